//! The engine, against a slow oracle and exhaustive search, and in small worked cases.

#![cfg(test)]

mod cases;
mod default_scores;
mod differential;
mod exhaustive;
mod fixtures;
mod full_cluster;
mod histories;
mod load;
mod oracle;
mod peers;
mod plugins;
mod preemption;
mod preferences;
mod reservations;
mod scores;
mod side_effects;
mod subgroups;
mod time;
