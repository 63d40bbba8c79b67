//! Downloads the official releases of Kubernetes and etcd, and checks them against their checksums.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::Path,
    time::Duration,
};

use flate2::read::GzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA256};
use ureq::{Agent, Body};

use super::{Failure, Program, setting};
use crate::{hex, os};

const LARGEST_CHECKSUMS: u64 = 64 << 10;
const LARGEST_PROGRAM: u64 = 512 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIME: Duration = Duration::from_secs(20 * 60);

/// The base URLs under which each project has a directory per version.
pub(super) struct Mirrors {
    pub(super) kubernetes: String,
    pub(super) etcd: String,
}

impl Mirrors {
    pub(super) fn from_env() -> Self {
        let url = |variable, default: &str| {
            setting(variable).as_deref().unwrap_or(default).trim_end_matches('/').to_owned()
        };
        Self {
            kubernetes: url("ULLAGE_SANDBOX_KUBERNETES_MIRROR", "https://dl.k8s.io/release"),
            etcd: url("ULLAGE_SANDBOX_ETCD_MIRROR", "https://github.com/etcd-io/etcd/releases/download"),
        }
    }

    pub(super) fn download(&self, program: Program, destination: &Path) -> Result<(), Failure> {
        let name = program.name();
        let version = program.pinned();
        let arch = architecture()?;
        let dir = destination.parent().ok_or("the destination has no directory")?;
        fs::create_dir_all(dir)?;
        if program == Program::Etcd {
            let base = format!("{}/v{version}", self.etcd);
            let release = format!("etcd-v{version}-linux-{arch}");
            let mut archive = tempfile::tempfile_in(dir)?;
            fetch_checked(&base, &format!("{release}.tar.gz"), "SHA256SUMS", &mut archive)?;
            archive.rewind()?;
            extract(archive, &Path::new(&release).join(name), destination)?;
        } else {
            let base = format!("{}/v{version}/bin/linux/{arch}", self.kubernetes);
            fetch_checked(&base, name, &format!("{name}.sha256"), &mut File::create(destination)?)?;
        }
        // Only now that it has been checked can it be run.
        Ok(os::set_mode(destination, 0o755)?)
    }
}

/// This machine's architecture, as Go names it.
pub(super) fn architecture() -> Result<&'static str, Failure> {
    match env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => Err(format!("no release is known for {other}").into()),
    }
}

/// Copies `base/name` into `file`, and fails unless it matches its entry in `base/checksums`.
fn fetch_checked(base: &str, name: &str, checksums: &str, file: &mut File) -> Result<(), Failure> {
    let url = format!("{base}/{name}");
    let checksums_url = format!("{base}/{checksums}");
    crate::try_eprintln!("Downloading {url} (needed only once)");
    let listing = get(&checksums_url)
        .and_then(|body| Ok(body.into_with_config().limit(LARGEST_CHECKSUMS).read_to_string()?))
        .map_err(|cause| format!("cannot download {checksums_url}: {cause}"))?;
    let expected =
        checksum_of(name, &listing).ok_or_else(|| format!("{checksums_url} has no checksum for {name}"))?;
    let actual = get(&url)
        .and_then(|body| save(body, file))
        .map_err(|cause| format!("cannot download {url}: {cause}"))?;
    if !actual.eq_ignore_ascii_case(expected) {
        return Err(format!("{url} has the checksum {actual}, but {checksums_url} says {expected}").into());
    }
    Ok(())
}

fn get(url: &str) -> Result<Body, Failure> {
    let mut config = Agent::config_builder()
        // An HTTPS source must not be redirected to plain HTTP.
        .https_only(url.starts_with("https:"))
        .timeout_connect(Some(READ_TIMEOUT))
        .timeout_per_read(Some(READ_TIMEOUT))
        .timeout_global(Some(DOWNLOAD_TIME));
    if matches!(url.parse::<http::Uri>()?.host(), Some("127.0.0.1" | "[::1]" | "localhost")) {
        config = config.proxy(None);
    }
    Ok(config.build().new_agent().get(url).call()?.into_body())
}

/// Writes a body to a file, and returns its SHA-256.
fn save(body: Body, file: &mut File) -> Result<String, Failure> {
    let length = body.content_length();
    if let Some(length) = length.filter(|&length| length > LARGEST_PROGRAM) {
        return Err(format!("its {length} bytes are over the limit of {LARGEST_PROGRAM}").into());
    }
    let progress = length
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    let mut reader = progress.wrap_read(body.into_with_config().limit(LARGEST_PROGRAM).reader());
    let mut digest = Context::new(&SHA256);
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = reader.read(&mut buffer)?;
        if count == 0 {
            file.sync_all()?;
            return Ok(hex(digest.finish().as_ref()));
        }
        digest.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
    }
}

/// Reads both `sha256sum` listings and files that hold a bare digest.
fn checksum_of<'a>(name: &str, listing: &'a str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let digest = words.next().filter(|digest| digest.len() == 64)?;
        words.next().is_none_or(|file| file.rsplit(['/', '*']).next() == Some(name)).then_some(digest)
    })
}

/// Copies out one member. The archive's own paths are never written to.
fn extract(archive: File, member: &Path, destination: &Path) -> Result<(), Failure> {
    let mut archive = tar::Archive::new(GzDecoder::new(archive).take(LARGEST_PROGRAM));
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.path()? == member {
            let mut file = File::create(destination)?;
            io::copy(&mut entry, &mut file)?;
            return Ok(file.sync_all()?);
        }
    }
    Err(format!("the release's archive has no {}", member.display()).into())
}
