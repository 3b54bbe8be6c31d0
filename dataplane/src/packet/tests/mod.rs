//! Properties of the parsers and of every rewrite, with `etherparse` as the oracle.

mod parsing;
mod rewriting;

use proptest::prelude::*;
use proptest::test_runner::Config;

use super::plain::{Deltas, Plain, Shape};
use super::{Body, Packet, rewrite};
use crate::address::Tuple;
use crate::spec::Protocol;
use crate::testing::*;

/// Calls a function that is generic over a plain shape with the frame's own, if it has one.
macro_rules! with_shape_of {
    ($frame:expr, $function:ident($($argument:expr),*)) => {
        match Shape::of($frame) {
            Shape::Udp4 => $function::<false, false>($($argument),*),
            Shape::Tcp4 => $function::<false, true>($($argument),*),
            Shape::Udp6 => $function::<true, false>($($argument),*),
            Shape::Tcp6 => $function::<true, true>($($argument),*),
            Shape::Other => None,
        }
    };
}
use with_shape_of;
