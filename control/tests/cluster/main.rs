//! The sources and the fleet's tasks, against files, a scripted server and a real API server.

mod files;
mod fleet;
mod gateway;
mod probes;
mod real_api;
mod scripted;
mod watches;
