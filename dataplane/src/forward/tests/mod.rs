//! Dialogues with the whole pipeline, each in both families, and properties that hold for any frame.

mod access;
mod counting;
mod direct;
mod egress;
mod events;
mod explaining;
mod floods;
mod fragments;
mod grants;
mod headers;
mod hooks;
mod icmp;
mod limits;
mod mtu;
mod overload;
mod properties;
mod scenario;
mod services;
mod snat;
mod states;
mod timeouts;

use crate::spec::*;
use crate::testing::*;
use crate::{DropReason, Phase, Readiness, Verdict};
