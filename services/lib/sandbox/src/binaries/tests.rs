//! Every source is a fake made here: scripts for programs, and a loopback server for the releases.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

use super::*;
use crate::{hex, os};

const KUBECTL: &str = "#!/bin/sh\necho 'Client Version: v1.34.3'\n";
const ETCD: &str = "#!/bin/sh\necho 'etcd Version: 3.4.16'\n";

fn script(path: PathBuf, text: &str) -> Result<PathBuf> {
    fs::create_dir_all(path.parent().unwrap())?;
    fs::write(&path, text)?;
    os::set_mode(&path, 0o755)?;
    Ok(path)
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

/// A response that announces `length` bytes, whatever it holds.
fn response(length: usize, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").as_bytes(), body].concat()
}

fn whole(body: impl AsRef<[u8]>) -> Vec<u8> {
    response(body.as_ref().len(), body.as_ref())
}

/// A locator with an empty cache and search path, whose mirrors give these responses and otherwise 404.
fn locator(responses: impl Into<HashMap<String, Vec<u8>>>) -> Result<(Locator, TempDir)> {
    let responses = responses.into();
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let found = head.first().and_then(|line| responses.get(line.split(' ').nth(1)?));
            let _ = stream.write_all(found.map_or(b"HTTP/1.1 404 Not Found\r\n\r\n", Vec::as_slice));
        }
    });
    let dir = TempDir::new()?;
    let locator = Locator {
        search: Vec::new(),
        cache: Some(dir.path().join("cache")),
        conda: None,
        mirrors: Mirrors { kubernetes: url.clone(), etcd: url },
        home: dir.path().to_owned(),
        kubeconfig: dir.path().join("kubeconfig"),
    };
    Ok((locator, dir))
}

fn kubectl_release(program: Vec<u8>, checksum: &str) -> [(String, Vec<u8>); 2] {
    let path = format!("/v1.34.3/bin/linux/{}/kubectl", release::architecture().unwrap());
    [(format!("{path}.sha256"), whole(checksum)), (path, program)]
}

#[test]
fn reads_versions_among_other_output() {
    for (output, want) in [
        ("etcd Version: 3.4.16\nGit SHA: d19fbe5\nGo Version: go1.12.17", Some(Version(3, 4))),
        ("Kubernetes v1.34.3", Some(Version(1, 34))),
        ("Kubernetes v1.33.0-rc.1+k3s1", Some(Version(1, 33))),
        (
            "W1225 04:11:50.123 oops\nClient Version: v1.32.4-dispatcher\nKustomize Version: v5.5.0",
            Some(Version(1, 32)),
        ),
        ("Client Version: version.Info{Major:\"1\", Minor:\"20\"}\nKustomize Version: v5.0.1", None),
        ("Kubernetes v99999999999.1", None),
        ("", None),
    ] {
        assert_eq!(Version::reported_in(output), want, "{output}");
    }
}

#[test]
fn takes_the_first_program_that_is_recent_enough() -> Result<()> {
    let (mut locator, dir) = locator([])?;
    locator.search = ["missing", "old", "broken", "good", "later"].map(|name| dir.path().join(name)).into();
    script(dir.path().join("old/kubectl"), &KUBECTL.replace("1.34", "1.9"))?;
    script(dir.path().join("broken/kubectl"), &format!("{KUBECTL}exit 1\n"))?;
    let good = script(dir.path().join("good/kubectl"), KUBECTL)?;
    script(dir.path().join("later/kubectl"), KUBECTL)?;
    assert_eq!(locator.locate(Program::Kubectl)?, good);
    Ok(())
}

#[test]
fn downloads_a_kubernetes_release_once() -> Result<()> {
    let (first, _dir) = locator(kubectl_release(whole(KUBECTL), &sha256(KUBECTL.as_bytes())))?;
    let path = first.locate(Program::Kubectl)?;
    assert_eq!(fs::read_to_string(&path)?, KUBECTL);

    let (offline, _other) = locator([])?;
    assert_eq!(Locator { cache: first.cache, ..offline }.locate(Program::Kubectl)?, path);
    Ok(())
}

#[test]
fn unpacks_etcd_from_its_release() -> Result<()> {
    let release = format!("etcd-v3.4.16-linux-{}", release::architecture().unwrap());
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, text) in [("etcdctl", "other"), ("etcd", ETCD)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, format!("{release}/{name}"), text.as_bytes())?;
    }
    let archive = archive.into_inner()?.finish()?;
    let sums =
        format!("{}  etcd-v3.4.16-darwin-amd64.zip\n{}  {release}.tar.gz\n", sha256(b""), sha256(&archive));
    let (locator, _dir) = locator([
        ("/v3.4.16/SHA256SUMS".to_owned(), whole(sums)),
        (format!("/v3.4.16/{release}.tar.gz"), whole(archive)),
    ])?;
    assert_eq!(fs::read_to_string(locator.locate(Program::Etcd)?)?, ETCD);
    Ok(())
}

#[test]
fn refuses_bad_downloads_and_does_not_remember_them() -> Result<()> {
    let sum = sha256(KUBECTL.as_bytes());
    for (responses, want) in [
        (Vec::from(kubectl_release(whole(KUBECTL), &sha256(b"other"))), "has the checksum"),
        (kubectl_release(whole(KUBECTL), "<html>").into(), "has no checksum"),
        (kubectl_release(response(1000, KUBECTL.as_bytes()), &sum).into(), "cannot download"),
        (kubectl_release(response(1 << 30, b""), &sum).into(), "over the limit"),
        (kubectl_release(Vec::new(), &sum)[..1].into(), "404"),
        (Vec::new(), "404"),
    ] {
        let (locator, _dir) = locator(HashMap::from_iter(responses))?;
        for _ in 0..2 {
            let error = locator.locate(Program::Kubectl).unwrap_err().to_string();
            assert!(error.contains(want) && error.contains("KUBEBUILDER_ASSETS"), "want {want}: {error}");
        }
    }
    Ok(())
}

#[test]
fn installs_once_for_concurrent_callers_and_redoes_an_interrupted_install() -> Result<()> {
    let (mut locator, dir) = locator([])?;
    script(dir.path().join("kubectl"), KUBECTL)?;
    // The first call fails, after it has put the program in place.
    let conda = r#"#!/bin/sh
        cd "$(dirname "$0")" && echo "$*" >>calls && test ! -e "$7" || exit 2
        mkdir -p "$7/bin" && cp kubectl "$7/bin" && sleep 0.2
        test -e failed || { touch failed; echo 'disk full'; exit 1; }"#;
    script(dir.path().join("mamba"), conda)?;
    locator.conda = conda::find(&[dir.path().to_owned()]);

    let error = locator.locate(Program::Kubectl).unwrap_err().to_string();
    assert!(error.contains("disk full"), "{error}");

    let prefix = dir.path().join("cache/conda-kubernetes-client-1.34.3");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(locator.locate(Program::Kubectl).unwrap(), prefix.join("bin/kubectl")));
        }
    });
    let call = format!(
        "create --yes --override-channels --channel conda-forge --prefix {} kubernetes-client=1.34.3\n",
        prefix.display()
    );
    assert_eq!(fs::read_to_string(dir.path().join("calls"))?, call.repeat(2));
    Ok(())
}

#[test]
fn gives_up_on_a_program_that_hangs() {
    let mut command = Command::new("sleep");
    command.arg("600");
    let error = run(command, Duration::from_millis(50)).unwrap_err().to_string();
    assert!(error.contains("did not finish"), "{error}");
}
