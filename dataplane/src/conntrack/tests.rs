//! The table against a model, against rivals, and against sudden death.

pub fn step() {}
