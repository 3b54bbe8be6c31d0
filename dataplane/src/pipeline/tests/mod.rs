//! Dialogues with the whole pipeline, each in both families, and properties that hold for any frame.

mod access;
mod services;

use crate::spec::*;
use crate::testing::*;
use crate::{DropReason, Phase, Readiness, Verdict};
