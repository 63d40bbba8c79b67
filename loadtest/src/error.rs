use std::{io, path::PathBuf};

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

impl Error {
    pub(crate) fn api(action: impl Into<String>, source: kube::Error) -> Self {
        Self::Api { action: action.into(), source: Box::new(source) }
    }
}
