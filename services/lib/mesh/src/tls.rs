//! Mutual TLS. A certificate names its role, not its address: `cache.ullage`, `scheduler.ullage` and so on.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::{FutureExt, Stream, TryStreamExt};
use prometheus_client::metrics::gauge::Gauge;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tonic::{Request, Status};

use crate::{Error, Fatal, Role, causes, clip, limits::CONNECT_TIMEOUT};

/// Further connections wait in the kernel's backlog.
const MAX_HANDSHAKES: usize = 256;
const EXPIRY_CHECK_PERIOD: Duration = Duration::from_secs(60);
/// Anyone can connect, so refusals are logged no more often than this.
const REFUSAL_LOG_PERIOD: Duration = Duration::from_secs(10);

/// The authorities, the certificate and the key, as PEM.
type Files = [Vec<u8>; 3];

/// The files are read for each connection, so new ones need no restart. Connections are few and last long.
#[derive(Clone)]
pub(crate) struct Tls {
    dir: PathBuf,
    /// The files as last read, and the last that were usable.
    latest: Arc<Mutex<(Files, Configs)>>,
}

#[derive(Clone)]
struct Configs {
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
    /// In Unix seconds.
    expires: u64,
}

impl Tls {
    pub(crate) fn load(dir: &Path) -> Result<Self, Error> {
        let files = read(dir)?;
        let configs = Configs::new(&files).map_err(|error| Error::Certificates(dir.into(), error))?;
        Ok(Self { dir: dir.into(), latest: Arc::new(Mutex::new((files, configs))) })
    }

    fn current(&self) -> Configs {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(files) = read(&self.dir).ok().filter(|files| *files != latest.0) {
            match Configs::new(&files) {
                Ok(configs) => {
                    tracing::info!("using the new certificates");
                    latest.1 = configs;
                }
                Err(error) => tracing::warn!(error = causes(&*error), "keeping the old certificates"),
            }
            latest.0 = files;
        }
        latest.1.clone()
    }

    /// Open connections outlive their certificates, so a failed renewal would otherwise show only much later.
    pub(crate) async fn watch_expiry(self, gauge: Gauge) {
        loop {
            let expires = self.current().expires;
            gauge.set(expires as i64);
            if expires < UnixTime::now().as_secs() {
                tracing::warn!("tls.crt has expired, so no new connection will work");
            }
            sleep(EXPIRY_CHECK_PERIOD).await;
        }
    }

    pub(crate) async fn connect(
        &self,
        tcp: TcpStream,
        server: Role,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(dns_name(server)).map_err(io::Error::other)?;
        TlsConnector::from(self.current().client).connect(name, tcp).await
    }

    /// Those of `incoming` whose peers have a certificate from our authority.
    pub(crate) fn accept(
        self,
        incoming: impl Stream<Item = io::Result<TcpStream>>,
    ) -> impl Stream<Item = io::Result<server::TlsStream<TcpStream>>> {
        // Only the listener's own errors pass. A peer that fails its handshake is dropped.
        let handshake = move |tcp: TcpStream| {
            timeout(CONNECT_TIMEOUT, TlsAcceptor::from(self.current().server).accept(tcp)).map(Ok)
        };
        let mut logged: Option<Instant> = None;
        let mut log = move |error: &io::Error| {
            // A probe that only connects and leaves is no news.
            let is_refusal = error.kind() == io::ErrorKind::InvalidData;
            if is_refusal && logged.is_none_or(|at| at.elapsed() >= REFUSAL_LOG_PERIOD) {
                logged = Some(Instant::now());
                tracing::warn!(error = clip(&error.to_string()), "refused a connection");
            }
        };
        incoming.map_ok(handshake).try_buffer_unordered(MAX_HANDSHAKES).try_filter_map(move |in_time| {
            std::future::ready(Ok(in_time.ok().and_then(|shaken| shaken.inspect_err(&mut log).ok())))
        })
    }
}

/// webpki has no getter for this, but names it when it refuses a certificate at the end of time.
fn not_after(certificate: &CertificateDer<'_>) -> Option<u64> {
    let (never, usage) = (UnixTime::since_unix_epoch(Duration::MAX), webpki::KeyUsage::client_auth());
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    match certificate.verify_for_usage(&[], &[], &[], never, usage, None, None) {
        Err(webpki::Error::CertExpired { not_after, .. }) => Some(not_after.as_secs()),
        _ => None,
    }
}

fn read(dir: &Path) -> Result<Files, Error> {
    let read = |name| fs::read(dir.join(name)).map_err(|error| Error::TlsFile(dir.join(name), error));
    Ok([read("ca.crt")?, read("tls.crt")?, read("tls.key")?])
}

impl Configs {
    fn new([authorities, chain, key]: &Files) -> Result<Self, Fatal> {
        let certificates = |name: &str, pem| {
            let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            all.ok().filter(|all| !all.is_empty()).ok_or_else(|| format!("{name} has no certificate in PEM"))
        };
        let mut roots = RootCertStore::empty();
        certificates("ca.crt", authorities)?.into_iter().try_for_each(|root| roots.add(root))?;
        let (roots, chain) = (Arc::new(roots), certificates("tls.crt", chain)?);
        let key = PrivateKeyDer::from_pem_slice(key).or(Err("tls.key has no private key in PEM"))?;
        let expires = chain.first().and_then(not_after).ok_or("tls.crt has no valid lifetime")?;

        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto_provider()).build()?;
        let server =
            ServerConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
        let mut server =
            server.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key())?;
        let client =
            ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
        let mut client = client.with_root_certificates(roots).with_client_auth_cert(chain, key)?;
        (server.alpn_protocols, client.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
        Ok(Self { server: server.into(), client: client.into(), expires })
    }
}

/// The cryptography for all of Ullage's TLS.
pub fn crypto_provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum algorithms, but it is what kube and tonic are built with"
    )]
    rustls::crypto::ring::default_provider().into()
}

fn dns_name(role: Role) -> String {
    format!("{}.ullage", role.name())
}

/// Refuses a caller whose certificate is not for `role`. A caller without TLS is on this machine, and passes.
pub fn require_peer<T>(request: &Request<T>, role: Role) -> Result<(), Status> {
    let Some(chain) = request.peer_certs() else { return Ok(()) };
    let name = dns_name(role);
    let is_named = || {
        let certificate = webpki::EndEntityCert::try_from(chain.first()?).ok()?;
        certificate.verify_is_valid_for_subject_name(&ServerName::try_from(name.as_str()).ok()?).ok()
    };
    is_named().ok_or_else(|| Status::permission_denied(format!("this call needs a certificate for {name}")))
}
