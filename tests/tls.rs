//! Who may talk to the cache.

use std::fs;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use ullage_proto::cache::{Hello, WatchRequest, WorkRequest, cache_service_client::CacheServiceClient};
use ullage_sandbox::free_port;

use crate::harness::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// A certificate and its key.
    fn issue(&self, name: &str) -> Result<(String, String)> {
        let key = KeyPair::generate()?;
        Ok((CertificateParams::new([name.into()])?.signed_by(&key, &self.0)?.pem(), key.serialize_pem()))
    }

    fn write_dir(&self, dir: String, name: &str) -> Result<String> {
        let (certificate, key) = self.issue(name)?;
        fs::create_dir(&dir)?;
        for (file, text) in [("ca.crt", self.0.pem()), ("tls.crt", certificate), ("tls.key", key)] {
            fs::write(format!("{dir}/{file}"), text)?;
        }
        Ok(dir)
    }
}

/// The codes that Watch and Work are answered with.
async fn codes(channel: Channel) -> [Code; 2] {
    let mut client = CacheServiceClient::new(channel);
    let hello = WorkRequest { hello: Some(Hello { name: "test".into(), window: 1 }), decisions: vec![] };
    let results = [
        client.watch(WatchRequest::default()).await.err(),
        client.work(tokio_stream::once(hello)).await.err(),
    ];
    results.map(|error| error.map_or(Code::Ok, |status| status.code()))
}

#[tokio::test]
async fn only_a_schedulers_certificate_takes_work() -> Result<()> {
    let (cluster, ours, foreign) = (Cluster::with_node().await?, Authority::new()?, Authority::new()?);
    let [listen, read_listen] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
    let cache_dir = ours.write_dir(cluster.path("cache-tls"), "cache.ullage")?;
    let scheduler_dir = ours.write_dir(cluster.path("scheduler-tls"), "scheduler.ullage")?;
    let _cache = cluster.run(
        "cache",
        &["cache", "--listen", &listen, "--read-listen", &read_listen, "--tls-dir", &cache_dir],
    )?;
    let _scheduler =
        cluster.run("scheduler", &["scheduler", "--cache", &listen, "--tls-dir", &scheduler_dir])?;
    cluster.create(pod("over-tls", json!({}))).await?;
    cluster.bound("over-tls").await?;

    let with = |identity: Option<(String, String)>| {
        let mut tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(ours.0.pem()))
            .domain_name("cache.ullage");
        if let Some((certificate, key)) = identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        anyhow::Ok(Endpoint::from_shared(format!("https://{listen}"))?.tls_config(tls)?.connect_lazy())
    };
    let plain = |addr| anyhow::Ok(Endpoint::from_shared(format!("http://{addr}"))?.connect_lazy());
    assert_eq!(codes(with(Some(ours.issue("scheduler.ullage")?))?).await, [Code::Ok, Code::Ok]);
    assert_eq!(codes(with(Some(ours.issue("reader.ullage")?))?).await, [Code::Ok, Code::PermissionDenied]);
    assert_eq!(codes(plain(&read_listen)?).await, [Code::Ok, Code::PermissionDenied]);
    for channel in [with(Some(foreign.issue("scheduler.ullage")?))?, with(None)?, plain(&listen)?] {
        assert!(!codes(channel).await.contains(&Code::Ok));
    }
    Ok(())
}
