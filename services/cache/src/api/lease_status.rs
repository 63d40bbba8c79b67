//! What the election publishes for the actor and the writers.

use std::time::Duration;

use tokio::time::Instant;

use crate::input::LeaderState;

/// Who held the Lease when it was last read or renewed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    #[default]
    Unknown,
    /// The cache at this address holds it.
    Following(String),
    Leading {
        term: u64,
        /// When this cache stops leading, unless it has renewed.
        until: Instant,
        /// The earliest that another cache can take over.
        lapses: Instant,
    },
}

impl LeaseStatus {
    /// Which cache leads at this very moment. A process that was frozen finds that it no longer does.
    pub(crate) fn current(&self) -> LeaderState {
        match self {
            Self::Following(address) => LeaderState::Following(address.clone()),
            Self::Leading { term, until, .. } if Instant::now() < *until => {
                LeaderState::Leading { term: *term }
            }
            Self::Leading { .. } | Self::Unknown => LeaderState::Unknown,
        }
    }

    /// The term, if this cache leads at this very moment.
    pub(crate) fn term(&self) -> Option<u64> {
        self.current().term()
    }

    /// How long a write in this term may take before another cache could be leading. `None` if the term has ended.
    pub(crate) fn time_left_in(&self, term: u64) -> Option<Duration> {
        match self {
            Self::Leading { lapses, .. } if self.term() == Some(term) => {
                Some(lapses.duration_since(Instant::now()))
            }
            _ => None,
        }
    }
}
