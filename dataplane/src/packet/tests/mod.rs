//! Properties of the parsers and of every rewrite, with `etherparse` as the oracle.

mod parsing;
mod rewriting;

use proptest::prelude::*;
use proptest::test_runner::Config;

use super::plain::{Deltas, Plain, Shape, by_shape};
use super::{Body, Packet, rewrite};
use crate::address::Tuple;
use crate::spec::Protocol;
use crate::testing::*;
