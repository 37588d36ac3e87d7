//! `mlx serve`, on loopback ports that the system chooses.

mod access;
mod clients;
mod ending;
mod python;
mod refusals;
mod replies;
mod served;
