use std::{io, process::ExitStatus, time::Duration};

/// Why the sandbox could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(
        "the sandbox needs Linux, and this is {}: run it in a Linux virtual machine, container or WSL 2",
        std::env::consts::OS
    )]
    Unsupported,

    #[error("cannot {action}")]
    Io { action: String, source: io::Error },

    #[error("cannot {action}")]
    Api { action: String, source: Box<kube::Error> },

    #[error(
        "cannot install {program}: {cause}\nTo use your own, put {program} {oldest} or later on PATH, or \
         in a directory named by KUBEBUILDER_ASSETS"
    )]
    Install { program: &'static str, oldest: String, cause: String },

    #[error("a real node needs {0}")]
    RealNode(String),

    #[error("cannot generate the sandbox's credentials: {0}")]
    Credentials(String),

    #[error("{name} stopped while starting ({status}). Its log ends:\n{log}")]
    Exited { name: String, status: ExitStatus, log: String },

    #[error("{name} was not ready within {within:?}; is the machine overloaded? Its log ends:\n{log}")]
    NotReady { name: String, within: Duration, log: String },

    #[error("{name} was still running {within:?} after SIGTERM. Its log ends:\n{log}")]
    StillRunning { name: String, within: Duration, log: String },

    #[error("expected YAML documents that are each a CustomResourceDefinition: {0}")]
    InvalidCrds(String),

    #[error("the CRD {name} was not served within {within:?}: {state}")]
    CrdNotServed { name: String, within: Duration, state: String },
}

/// Names the action that a failed call was part of.
pub(crate) trait During<T> {
    fn during(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action: action.into(), source })
    }
}

impl<T> During<T> for kube::Result<T> {
    fn during(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|source| Error::Api { action: action.into(), source: Box::new(source) })
    }
}
