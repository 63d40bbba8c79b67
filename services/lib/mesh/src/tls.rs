//! Mutual TLS. A certificate names its role, not its address: `cache.ullage`, `scheduler.ullage` and so on.

use std::{fs, path::Path};

use rustls::pki_types::ServerName;
use tonic::{
    Request, Status,
    transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig},
};

use crate::{Error, Role};

pub(crate) struct Tls {
    authority: Certificate,
    identity: Identity,
}

impl Tls {
    pub(crate) fn load(dir: &Path) -> Result<Self, Error> {
        let read = |name| fs::read(dir.join(name)).map_err(|error| Error::TlsFile(dir.join(name), error));
        Ok(Self {
            authority: Certificate::from_pem(read("ca.crt")?),
            identity: Identity::from_pem(read("tls.crt")?, read("tls.key")?),
        })
    }

    pub(crate) fn server(&self) -> ServerTlsConfig {
        let config =
            ServerTlsConfig::new().identity(self.identity.clone()).client_ca_root(self.authority.clone());
        config.timeout(crate::client::CONNECT_TIMEOUT)
    }

    pub(crate) fn client(&self, server: Role) -> ClientTlsConfig {
        let config =
            ClientTlsConfig::new().identity(self.identity.clone()).ca_certificate(self.authority.clone());
        config.domain_name(dns_name(server)).timeout(crate::client::CONNECT_TIMEOUT)
    }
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
