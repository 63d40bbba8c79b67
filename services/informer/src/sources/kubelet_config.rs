//! The kubelet's settings: from its `/configz` if that can be trusted, else from its configuration file.

mod format;

use std::{
    error::Error,
    fs::File,
    io::{self, Read},
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::AsyncReadExt;
use kube::{Client, Config};
use rustls::CertificateError;
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{Instant, timeout},
};
use ullage_k8s::local;
use ullage_mesh::{Fatal, Mesh, causes, clip};
use ullage_proto::informer::{KubeletConfig, KubeletConfigOrigin};

use super::{Latest, Objects, POLL_PERIOD};
use crate::health::{Health, WithHealth};

/// Settings change only when the kubelet restarts, and each try is a TLS handshake that it may log.
const PERIOD: Duration = Duration::from_secs(60);
/// How long to wait for the Node, and then for each request. It is short, so that the fallback to the file comes soon
/// after a start.
const DEADLINE: Duration = Duration::from_secs(2);
/// A kubelet that is restarting must not make the settings flap to the file's and back.
const CONFIGZ_GRACE: Duration = Duration::from_secs(300);
const MAX_BYTES: u64 = 1 << 20;

/// Why a request to `/configz` failed.
#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("{} (see --kubelet-ca)", rustls::Error::InvalidCertificate(.0.clone()))]
    Certificate(CertificateError),
    #[error("the kubelet answered {code}: {message}")]
    Status { code: u16, message: String },
    #[error("no answer within {DEADLINE:?}")]
    Timeout,
    #[error("{0}")]
    Other(String),
}

/// Polls the kubelet's settings.
pub(super) struct Reader {
    /// The API server's credentials, with the CA for the kubelet.
    client: Config,
    file: PathBuf,
    configz_grace_ends: Instant,
}

impl Reader {
    pub(super) fn new(mut client: Config, ca: Option<PathBuf>, file: PathBuf) -> Result<Self, Fatal> {
        // The API server's TLS and proxy settings do not apply to the kubelet.
        client.accept_invalid_certs = false;
        client.proxy_url = None;
        client.tls_server_name = None;
        if let Some(ca) = ca {
            let what = format!("cannot use --kubelet-ca {}", ca.display());
            client.root_cert = Some(Vec::new());
            client.root_cert_file = Some(ca);
            Client::try_from(client.clone()).map_err(|error| format!("{what}: {}", causes(&error)))?;
        }
        Ok(Self { client, file, configz_grace_ends: Instant::now() })
    }

    pub(super) fn poll(
        mut self,
        mesh: &Mesh,
        mut node: Latest<Objects<local::Node>>,
    ) -> Latest<Option<KubeletConfig>> {
        let (sender, receiver) = watch::channel(WithHealth::new(Health::of_kubelet("kubelet_config")));
        let kubelet_of = |node: &WithHealth<Objects<local::Node>>| {
            node.value.iter().find_map(|(name, node)| Some((name.clone(), node.kubelet?)))
        };
        mesh.spawn(async move {
            let _ = timeout(DEADLINE, node.wait_for(|node| node.health.is_done_waiting())).await;
            loop {
                let kubelet = kubelet_of(&node.borrow());
                let outcome =
                    self.read(kubelet.as_ref().map(|(name, address)| (name.as_str(), *address))).await;
                let pause = if outcome.is_ok() && kubelet.is_some() { PERIOD } else { POLL_PERIOD };
                sender.send_modify(|config| config.record(outcome.map(Some)));
                let _ = timeout(pause, node.wait_for(|node| kubelet_of(node) != kubelet)).await;
            }
        });
        receiver
    }

    async fn read(&mut self, kubelet: Option<(&str, SocketAddr)>) -> Result<KubeletConfig, String> {
        let configz_error = match self.read_configz(kubelet).await {
            Ok(config) => {
                self.configz_grace_ends = Instant::now() + CONFIGZ_GRACE;
                return Ok(config);
            }
            Err(error) if Instant::now() < self.configz_grace_ends => {
                return Err(error);
            }
            Err(error) => error,
        };
        let location = self.file.display().to_string();
        match block_in_place(|| read_file(&self.file)) {
            Ok(config) => {
                let origin = KubeletConfigOrigin::File.into();
                Ok(KubeletConfig { origin, location, configz_error: clip(&configz_error), ..config })
            }
            Err(error) => Err(format!("{location}: {error}; and {configz_error}")),
        }
    }

    async fn read_configz(&self, kubelet: Option<(&str, SocketAddr)>) -> Result<KubeletConfig, String> {
        let (name, address) = kubelet.ok_or("no Node gives an address and port for /configz")?;
        let location = format!("https://{address}/configz");
        let read = async {
            // With the system's CAs, whoever could edit the Node could collect our credentials.
            if self.client.root_cert.is_none() {
                return Err("there is no CA to verify it with; give --kubelet-ca".into());
            }
            // A kubelet that makes its own certificate puts only the node's name in it.
            let body = match self.fetch(address, None).await {
                Err(FetchError::Certificate(CertificateError::NotValidForNameContext { .. })) => {
                    self.fetch(address, Some(name)).await
                }
                other => other,
            };
            format::from_configz(&within_limit(body.map_err(|error| error.to_string())?)?)
        };
        match read.await {
            Ok(config) => {
                Ok(KubeletConfig { origin: KubeletConfigOrigin::Configz.into(), location, ..config })
            }
            Err(error) => Err(format!("{location}: {error}")),
        }
    }

    async fn fetch(&self, address: SocketAddr, server_name: Option<&str>) -> Result<Vec<u8>, FetchError> {
        let fetch = async {
            let mut config = self.client.clone();
            config.cluster_url = format!("https://{address}").parse().map_err(FetchError::other)?;
            config.tls_server_name = server_name.map(Into::into);
            let client = Client::try_from(config).map_err(FetchError::other)?;
            let request = http::Request::get("/configz").body(Vec::new()).map_err(FetchError::other)?;
            let response = std::pin::pin!(client.request_stream(request).await?);
            let mut body = Vec::new();
            response.take(MAX_BYTES + 1).read_to_end(&mut body).await.map_err(FetchError::other)?;
            Ok(body)
        };
        timeout(DEADLINE, fetch).await.map_err(|_| FetchError::Timeout)?
    }
}

impl FetchError {
    fn other(error: impl Error + 'static) -> Self {
        Self::Other(causes(&error))
    }
}

impl From<kube::Error> for FetchError {
    fn from(error: kube::Error) -> Self {
        if let Some(error) = certificate_error(&error) {
            return Self::Certificate(error.clone());
        }
        match error {
            kube::Error::Api(status) => {
                Self::Status { code: status.code, message: status.message.trim().into() }
            }
            error => Self::other(error),
        }
    }
}

/// The reason that rustls refused the peer's certificate, if that is among the causes of `error`.
fn certificate_error<'a>(mut error: &'a (dyn Error + 'static)) -> Option<&'a CertificateError> {
    loop {
        if let Some(rustls::Error::InvalidCertificate(reason)) = error.downcast_ref() {
            return Some(reason);
        }
        // The `source` of an `io::Error` skips the error that it wraps.
        error = match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref()?,
            None => error.source()?,
        };
    }
}

fn read_file(path: &Path) -> Result<KubeletConfig, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| error.to_string())?;
    format::from_file(&within_limit(bytes)?)
}

fn within_limit(bytes: Vec<u8>) -> Result<Vec<u8>, String> {
    if bytes.len() as u64 > MAX_BYTES {
        Err("the configuration is larger than 1 MiB".into())
    } else {
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rcgen::{CertifiedKey, KeyPair};
    use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };
    use tokio_rustls::TlsAcceptor;

    use super::*;

    /// Serves `/configz` on loopback, with this certificate.
    async fn kubelet(identity: &CertifiedKey<KeyPair>) -> SocketAddr {
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let config = ServerConfig::builder_with_provider(ullage_mesh::crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key.into())
            .unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(tcp).await else { continue };
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
                let body = r#"{"kubeletconfig": {"cpuManagerPolicy": "static"}}"#;
                let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                stream.write_all(response.as_bytes()).await.unwrap();
                stream.shutdown().await.unwrap();
            }
        });
        address
    }

    #[tokio::test]
    async fn a_trusted_certificate_may_have_the_nodes_name_in_place_of_its_address() {
        let [own, stranger] =
            [(); 2].map(|()| rcgen::generate_simple_self_signed(["node-1".into()]).unwrap());
        let address = kubelet(&own).await;
        let read = async |trusted: &CertifiedKey<KeyPair>, node_name| {
            let mut config = Config::new("https://localhost".parse().unwrap());
            config.root_cert = Some(vec![trusted.cert.der().to_vec()]);
            Reader::new(config, None, PathBuf::new()).unwrap().read_configz(Some((node_name, address))).await
        };
        assert_eq!(read(&own, "node-1").await.unwrap().cpu_manager_policy, "static");
        let wrong_name = read(&own, "node-2").await.unwrap_err();
        assert!(wrong_name.contains("not valid for name \"node-2\""), "{wrong_name}");
        let untrusted = read(&stranger, "node-1").await.unwrap_err();
        assert!(untrusted.contains("/configz: invalid peer certificate"), "{untrusted}");
        assert!(untrusted.ends_with("(see --kubelet-ca)"), "{untrusted}");
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_file_replaces_an_answer_from_configz_only_after_the_grace() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "kind: KubeletConfiguration").unwrap();
        let mut reader =
            Reader::new(Config::new("https://localhost".parse().unwrap()), None, file.path().into()).unwrap();
        reader.configz_grace_ends = Instant::now() + CONFIGZ_GRACE;
        assert!(reader.read(None).await.unwrap_err().contains("no Node gives"));
        reader.configz_grace_ends = Instant::now();
        assert_eq!(reader.read(None).await.unwrap().origin(), KubeletConfigOrigin::File);
    }
}
