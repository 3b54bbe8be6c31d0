//! Dialogues with the pipeline.
