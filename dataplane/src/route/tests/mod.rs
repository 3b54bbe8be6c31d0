//! Routing with no kernel at hand. `control/tests/kernel/routing.rs` holds the same lookups to the kernel's own answers.

mod arrivals;
mod exits;
mod ipsec;
mod marks;
mod numbering;
mod router;
mod rules;
mod sources;

use router::*;

use super::{Exit, *};
use crate::DropReason;
use crate::packet::label::{self, Hook, Order};
use crate::spec::*;
use crate::testing::*;
