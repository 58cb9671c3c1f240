//! The executable, its daemon and its C libraries, used as users use them.

mod both_paths;
mod c_programs;
mod clients;
mod commands;
mod connections;
mod libraries;
mod management;
mod misbehaviour;
mod support;
mod survival;
