//! Two connection managers joined by a simulated network, under virtual time.

mod directed;
mod listeners;
mod lossy;
mod network;
mod recorded;
