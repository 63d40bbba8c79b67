//! The cache's rules, driven through its inputs with the test playing the scheduler.

mod devices;
mod full;
mod gangs;
mod groups;
mod harness;
mod hyper_nodes;
mod leading;
mod moving;
mod neighbours;
mod observing_queues;
mod other_projects;
mod partial_gangs;
mod preempting;
mod properties;
mod queue_objects;
mod queues;
mod reclaimed;
mod replacing;
mod reserving;
mod resource_quotas;
mod simulation;
mod subgroups;
mod victims;
mod volumes;
mod waiting;
