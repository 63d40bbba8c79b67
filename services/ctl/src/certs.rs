//! `ullage certs`: an authority and a certificate for each role, kept in Secrets.
//!
//! The command is idempotent, and several copies may run at once.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, api::ObjectMeta};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use ullage_k8s::{KubeArgs, within_deadline};

const AUTHORITY_DAYS: i64 = 30 * 365;
const LIFETIME_DAYS: i64 = 365;
const RENEW_WITH_DAYS_LEFT: i64 = 120;
/// Nodes' clocks may be behind.
const BACKDATED_DAYS: i64 = 1;

/// The flags of `ullage certs`.
#[derive(Clone, Debug, clap::Args)]
pub struct CertsArgs {
    /// The Secrets are called PREFIX-ca and PREFIX-ROLE-tls, in the context's namespace
    #[arg(long, env = "ULLAGE_PREFIX", value_name = "PREFIX", default_value = "ullage")]
    #[arg(value_parser = label)]
    prefix: String,
    /// Make a certificate for ROLE.ullage. May be repeated
    #[arg(long, env = "ULLAGE_ROLE", value_name = "ROLE", default_value = "cache,scheduler")]
    #[arg(value_delimiter = ',', value_parser = label)]
    role: Vec<String>,
    #[command(flatten)]
    kube: KubeArgs,
}

fn label(text: &str) -> Result<String, &'static str> {
    crate::target::namespace(text).or(Err("expected 1 to 63 lower-case letters, digits and '-'"))
}

/// A Secret's data.
type Files = BTreeMap<String, ByteString>;

pub(crate) async fn run(args: CertsArgs) -> Result<()> {
    let secrets = Api::default_namespaced(args.kube.client().await?);
    let now = Timestamp::now();
    let name = format!("{}-ca", args.prefix);
    // Replacing an authority would cut off every service, so a broken one is left to the operator.
    let authority = reconcile(&secrets, &name, |_| true, || new_authority(now)).await?;
    for role in &args.role {
        let dns_name = format!("{role}.ullage");
        let is_good = |files: &Files| verify(files, &dns_name, &authority, now).is_ok();
        let make = || {
            issue(&dns_name, &authority, now).with_context(|| {
                format!(
                    "the Secret {name} is not a certificate authority that this command made; delete it to get a new one"
                )
            })
        };
        reconcile(&secrets, &format!("{}-{role}-tls", args.prefix), is_good, make).await?;
    }
    Ok(())
}

/// Creates the Secret, or replaces its data unless `is_good`. Returns the data that it has afterwards.
async fn reconcile(
    secrets: &Api<Secret>,
    name: &str,
    is_good: impl Fn(&Files) -> bool,
    make: impl Fn() -> Result<Files>,
) -> Result<Files> {
    let mut races_left = 5;
    loop {
        let found = within_deadline(secrets.get_opt(name))
            .await
            .with_context(|| format!("cannot read the Secret {name}"))?;
        let (written, verb) = match found {
            Some(Secret { data: Some(files), .. }) if is_good(&files) => {
                try_println!("{name} is up to date");
                return Ok(files);
            }
            Some(old) => {
                let secret = Secret { data: Some(make()?), ..old };
                (within_deadline(secrets.replace(name, &Default::default(), &secret)).await, "renewed")
            }
            None => {
                let labels = Some([("app.kubernetes.io/name".into(), "ullage".into())].into());
                let metadata = ObjectMeta { name: Some(name.into()), labels, ..ObjectMeta::default() };
                let secret = Secret {
                    metadata,
                    type_: Some("kubernetes.io/tls".into()),
                    data: Some(make()?),
                    ..Secret::default()
                };
                (within_deadline(secrets.create(&Default::default(), &secret)).await, "created")
            }
        };
        match written {
            Err(error) if error.code() == Some(409) && races_left > 0 => races_left -= 1,
            written => {
                let secret = written.with_context(|| format!("cannot write the Secret {name}"))?;
                try_println!("{name} was {verb}");
                return Ok(secret.data.unwrap_or_default());
            }
        }
    }
}

fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

fn params(common_name: &str, now: Timestamp, lifetime_days: i64) -> CertificateParams {
    let midnight = |offset| {
        let date = (now + days(offset)).to_zoned(TimeZone::UTC).date();
        rcgen::date_time_ymd(date.year().into(), date.month().unsigned_abs(), date.day().unsigned_abs())
    };
    let mut params = CertificateParams::default();
    params.not_before = midnight(-BACKDATED_DAYS);
    params.not_after = midnight(lifetime_days);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

fn authority_params(now: Timestamp) -> CertificateParams {
    let mut params = params("Ullage authority", now, AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn files<const N: usize>(all: [(&str, Vec<u8>); N]) -> Files {
    all.into_iter().map(|(name, bytes)| (name.into(), ByteString(bytes))).collect()
}

fn file<'a>(files: &'a Files, name: &str) -> Result<&'a [u8]> {
    Ok(&files.get(name).with_context(|| format!("it has no {name}"))?.0)
}

fn new_authority(now: Timestamp) -> Result<Files> {
    let key = KeyPair::generate()?;
    let certificate = authority_params(now).self_signed(&key)?;
    Ok(files([("tls.crt", certificate.pem().into()), ("tls.key", key.serialize_pem().into())]))
}

fn issue(dns_name: &str, authority: &Files, now: Timestamp) -> Result<Files> {
    let signer = KeyPair::from_pem(str::from_utf8(file(authority, "tls.key")?)?)?;
    let mut params = params(dns_name, now, LIFETIME_DAYS);
    let key = KeyPair::generate()?;
    params.subject_alt_names = vec![rcgen::SanType::DnsName(dns_name.try_into()?)];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params.signed_by(&key, &Issuer::new(authority_params(now), signer))?;
    let issued = files([
        ("ca.crt", file(authority, "tls.crt")?.into()),
        ("tls.crt", certificate.pem().into()),
        ("tls.key", key.serialize_pem().into()),
    ]);
    verify(&issued, dns_name, authority, now).map(|()| issued)
}

/// Fails unless the files belong together, are for `dns_name`, and will last until after their next renewal.
fn verify(files: &Files, dns_name: &str, authority: &Files, now: Timestamp) -> Result<()> {
    anyhow::ensure!(file(files, "ca.crt")? == file(authority, "tls.crt")?, "it has another authority");
    let root = CertificateDer::from_pem_slice(file(files, "ca.crt")?)?;
    let own = CertificateDer::from_pem_slice(file(files, "tls.crt")?)?;
    let provider = ullage_mesh::crypto_provider();
    CertifiedKey::from_der(
        vec![own.clone()],
        PrivateKeyDer::from_pem_slice(file(files, "tls.key")?)?,
        &provider,
    )?;

    let then = Duration::from_secs((now + days(RENEW_WITH_DAYS_LEFT)).as_second().unsigned_abs());
    let anchors = [webpki::anchor_from_trusted_cert(&root)?];
    let own = webpki::EndEntityCert::try_from(&own)?;
    let algorithms = provider.signature_verification_algorithms.all;
    let usage = webpki::KeyUsage::client_auth();
    own.verify_for_usage(algorithms, &anchors, &[], UnixTime::since_unix_epoch(then), usage, None, None)?;
    Ok(own.verify_is_valid_for_subject_name(&ServerName::try_from(dns_name)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_kept_only_if_it_is_ours_matches_its_key_and_is_not_due() {
        let now = Timestamp::now();
        let [ours, foreign] = [(); 2].map(|()| new_authority(now).unwrap());
        let [good, other] = [(); 2].map(|()| issue("cache.ullage", &ours, now).unwrap());
        let is_valid =
            |files: &Files, name, authority, later| verify(files, name, authority, now + days(later)).is_ok();
        assert_eq!(
            [0, 240, 250].map(|later| is_valid(&good, "cache.ullage", &ours, later)),
            [true, true, false]
        );
        assert!(
            !is_valid(&good, "scheduler.ullage", &ours, 0) && !is_valid(&good, "cache.ullage", &foreign, 0)
        );
        let mixed = good.into_iter().chain(other.into_iter().filter(|(name, _)| name == "tls.key")).collect();
        assert!(!is_valid(&mixed, "cache.ullage", &ours, 0));
    }
}
