//! The keys and the one administrator of a sandbox, made afresh each time.

use std::path::PathBuf;

use kube::{Client, Config};
use rcgen::KeyPair;
use ring::rand::{self, SystemRandom};
use serde_json::json;

use crate::{
    error::{During, Error},
    hex,
    process_scope::ProcessScope,
};

/// A real node's, in its private network. The kubelet refuses loopback, and this is reserved for documentation.
pub(crate) const NODE_ADDRESS: &str = "192.0.2.1";
/// Of the Service `kubernetes`, which is the first of the range.
const API_SERVICE_ADDRESS: &str = "10.0.0.1";

pub(crate) struct Credentials {
    /// Self-signed, so it is also the authority that clients trust.
    pub(crate) serving_cert: PathBuf,
    pub(crate) serving_key: PathBuf,
    pub(crate) account_private_key: PathBuf,
    pub(crate) account_public_key: PathBuf,
    pub(crate) token_file: PathBuf,
    serving_cert_der: Vec<u8>,
    token: String,
}

impl Credentials {
    pub(crate) fn generate(process_scope: &ProcessScope) -> Result<Self, Error> {
        let serving = rcgen::generate_simple_self_signed(
            ["127.0.0.1", "localhost", NODE_ADDRESS, API_SERVICE_ADDRESS].map(String::from),
        )
        .map_err(failed)?;
        let account = KeyPair::generate().map_err(failed)?;
        let token = hex(&rand::generate::<[u8; 16]>(&SystemRandom::new()).map_err(failed)?.expose());
        Ok(Self {
            serving_cert: process_scope.write("serving.crt", serving.cert.pem())?,
            serving_key: process_scope.write("serving.key", serving.signing_key.serialize_pem())?,
            account_private_key: process_scope.write("service-account.key", account.serialize_pem())?,
            account_public_key: process_scope.write("service-account.pub", account.public_key_pem())?,
            token_file: process_scope.write("tokens.csv", format!("{token},admin,admin,system:masters\n"))?,
            serving_cert_der: serving.cert.der().to_vec(),
            token,
        })
    }

    /// The administrator's client. It is not built from the kubeconfig, as that would heed `HTTPS_PROXY`.
    pub(crate) fn client(&self, port: u16) -> Result<Client, Error> {
        let mut config = Config::new(url(port).parse().map_err(failed)?);
        config.root_cert = Some(vec![self.serving_cert_der.clone()]);
        config.auth_info.token = Some(self.token.clone().into());
        Client::try_from(config).during("build a Kubernetes client")
    }

    pub(crate) fn kubeconfig(&self, port: u16) -> String {
        let name = "ullage-sandbox";
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{
                "name": name,
                "cluster": { "server": url(port), "certificate-authority": self.serving_cert.to_string_lossy() },
            }],
            "users": [{ "name": "admin", "user": { "token": self.token } }],
            "contexts": [{ "name": name, "context": { "cluster": name, "user": "admin", "namespace": "default" } }],
            "current-context": name,
        });
        format!("{config:#}\n")
    }
}

fn url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

fn failed(cause: impl ToString) -> Error {
    Error::Credentials(cause.to_string())
}
