//! The roles that a process can have.

/// The five services, and a scheduler's remote plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    Informer,
    Reporter,
    Reclaimer,
    Cache,
    Scheduler,
    UnitPlugin,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Informer => "informer",
            Self::Reporter => "reporter",
            Self::Reclaimer => "reclaimer",
            Self::Cache => "cache",
            Self::Scheduler => "scheduler",
            Self::UnitPlugin => "unit-plugin",
        }
    }
}
