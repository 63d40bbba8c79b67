use std::{io, path::PathBuf};

use ullage_simulator::table;

/// Why a run could not be carried out. A scheduler's wrong answer is a [`Finding`](crate::Finding).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },

    #[error("{}:{line}: {cause}", path.display())]
    Input { path: PathBuf, line: u64, cause: String },

    #[error("there is no ullage binary at {}: build one with `cargo build -p ullage`", .0.display())]
    NoUllage(PathBuf),

    #[error("cannot {action}")]
    Api { action: String, source: Box<kube::Error> },

    #[error("the audit cannot check {object}: {cause}")]
    Unauditable { object: String, cause: String },
}

impl From<table::Error> for Error {
    fn from(error: table::Error) -> Self {
        match error {
            table::Error::Read { path, source } => Self::Read { path, source },
            table::Error::Input { path, line, cause } => Self::Input { path, line, cause },
        }
    }
}

impl Error {
    pub(crate) fn api(action: impl Into<String>, source: kube::Error) -> Self {
        Self::Api { action: action.into(), source: Box::new(source) }
    }
}
