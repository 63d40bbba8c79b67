//! Connecting to the API server, and calling it with a deadline.

use std::{path::PathBuf, time::Duration};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
    core::Status,
};

/// The client library has no deadline of its own for a response.
const DEADLINE: Duration = Duration::from_secs(15);

/// Where the Kubernetes credentials come from.
#[derive(Clone, Debug, clap::Args)]
pub struct KubeArgs {
    /// Kubernetes credentials, and the namespace for Leases [default: KUBECONFIG, ~/.kube/config or the pod's]
    #[arg(long, env = "ULLAGE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Which context of the kubeconfig to use [default: its current one]
    #[arg(long, env = "ULLAGE_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

/// Why there is no Kubernetes client.
#[derive(Debug, thiserror::Error)]
#[error("cannot load Kubernetes credentials (give --kubeconfig, set KUBECONFIG, or run in a pod)")]
pub struct ConnectError(#[source] ullage_mesh::Fatal);

impl KubeArgs {
    /// Whether a flag names the cluster, rather than the environment.
    pub fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// A client. Nothing is sent yet, so the API server may still be down.
    pub async fn client(&self) -> Result<Client, ConnectError> {
        Client::try_from(self.config().await?).map_err(|error| ConnectError(error.into()))
    }

    /// The server's address and the credentials.
    pub async fn config(&self) -> Result<Config, ConnectError> {
        let config = async {
            let file = match (&self.kubeconfig, &self.context) {
                (None, None) => return Ok(Config::infer().await?),
                (None, Some(_)) => Kubeconfig::read()?,
                (Some(path), _) => Kubeconfig::read_from(path)?,
            };
            let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
            Ok(Config::from_custom_kubeconfig(file, &options).await?)
        };
        let mut config = config.await.map_err(ConnectError)?;
        // Each caller knows whether its request is safe to repeat, and for how long.
        config.default_retry = false;
        Ok(config)
    }
}

/// Why a request to the API server failed.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// The API server answered with an error.
    #[error("the API server answered {}: {}", .0.code, .0.message.trim())]
    Answered(Box<Status>),
    /// No answer came, so the request may or may not have taken effect.
    #[error("no answer from the API server: {0}")]
    Unanswered(String),
    /// The answer does not match the type asked for.
    #[error("cannot read the API server's answer: {0}")]
    Undecodable(serde_json::Error),
}

impl RequestError {
    /// The HTTP status, if there was an answer.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Answered(status) => Some(status.code),
            Self::Unanswered(_) | Self::Undecodable(_) => None,
        }
    }

    /// Whether the object that the request named by UID is deleted, or its name is another object's by now.
    pub fn is_object_gone(&self) -> bool {
        // Only the text tells a failed UID precondition from other conflicts, such as a webhook's or a budget's.
        let is_other_uid =
            |text: &str| text.contains("UID in precondition") || text.contains("UID in the precondition");
        matches!(self, Self::Answered(status) if status.code == 404 || status.code == 409 && is_other_uid(&status.message))
    }
}

impl From<kube::Error> for RequestError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Answered(status),
            kube::Error::SerdeError(error) => Self::Undecodable(error),
            other => Self::Unanswered(ullage_mesh::causes(&other)),
        }
    }
}

/// Awaits a request for at most 15 s.
pub async fn within_deadline<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, RequestError> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(RequestError::Unanswered(format!("timed out after {DEADLINE:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_means_that_the_object_is_gone_only_if_it_is_about_the_uid() {
        for (code, message, want) in [
            (404, "pods \"p\" not found", true),
            (409, "Precondition failed: UID in precondition: a, UID in object meta: b", true),
            (409, "the UID in the precondition (a) does not match the UID in record (b)", true),
            (
                409,
                "Operation cannot be fulfilled on poddisruptionbudgets.policy \"b\": the object has been modified",
                false,
            ),
            (409, "admission webhook \"w\" denied the request", false),
            (429, "Cannot evict pod as it would violate the pod's disruption budget.", false),
        ] {
            let status = kube::core::Status::failure(message, "").with_code(code).boxed();
            assert_eq!(RequestError::Answered(status).is_object_gone(), want, "{message}");
        }
    }
}
