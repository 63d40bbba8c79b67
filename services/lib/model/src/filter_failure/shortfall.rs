//! Why a node cannot give a pod its devices.

use std::fmt;

use strum::IntoEnumIterator;

/// What could cure a [`Shortfall`]. Its text is what is lacking, to follow "insufficient".
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
pub(crate) enum Cause {
    /// The node would lack them if all its devices were free.
    #[strum(serialize = "matching devices")]
    NoMatch,
    #[strum(serialize = "free devices")]
    InUse,
    /// Pods on other nodes may have them.
    #[strum(serialize = "free network-attached devices")]
    InUseAnywhere,
    #[strum(serialize = "access to allocated devices")]
    AllocatedElsewhere,
    #[strum(serialize = "devices within a queue's limit")]
    OverLimit,
}

/// A cause, with the request, selector or constraint that it is about.
#[derive(Clone, Debug)]
pub(crate) struct Shortfall(pub(crate) Cause, pub(crate) String);

impl Cause {
    /// The cause in the text of a [`Shortfall`]. A filter's failure has only that text, since its type cannot grow.
    pub(crate) fn of(text: &str) -> Option<Self> {
        let (lacking, _) = text.split_once(" (")?;
        Self::iter().find(|&cause| <&str>::from(cause) == lacking)
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", <&str>::from(self.0), self.1)
    }
}
