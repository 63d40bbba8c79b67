//! Running a command to its end, as a user at the sandbox would.

use std::ffi::OsStr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;
use ullage_sandbox::Process;

use super::{Cluster, ULLAGE, eventually};

pub(crate) const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/chart");

impl Cluster {
    /// Returns whether it succeeded, its output and its errors. `line` is split at spaces.
    pub(crate) async fn attempt(
        &self,
        program: impl AsRef<OsStr>,
        line: &str,
    ) -> Result<(bool, String, String)> {
        let mut command = Command::new(&program);
        command.args(line.split_whitespace()).current_dir(self.sandbox.dir()).kill_on_drop(true);
        command.env("KUBECONFIG", self.sandbox.kubeconfig()).env("HOME", self.sandbox.dir());
        let output = command.output().await.with_context(|| format!("cannot run {:?}", program.as_ref()))?;
        Ok((output.status.success(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
    }

    pub(crate) async fn call(&self, program: impl AsRef<OsStr>, line: &str) -> Result<String> {
        let (passed, output, errors) = self.attempt(program, line).await?;
        ensure!(passed, "{line} failed: {output}{errors}");
        Ok(output)
    }

    pub(crate) async fn kubectl(&self, line: &str) -> Result<String> {
        self.call(self.sandbox.kubectl().await?, line).await
    }

    pub(crate) async fn ask(&self, line: &str) -> Result<String> {
        self.call(ULLAGE, line).await
    }

    pub(crate) async fn ask_json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.ask(&format!("{line} -o json")).await?)?)
    }

    /// Repeats `ullage LINE` until what it prints has all of `wanted`. Returns whether it then succeeded.
    pub(crate) async fn says(&self, line: &str, wanted: &[&str]) -> Result<bool> {
        let mut last = String::new();
        let what = format!("`ullage {line}` to say {wanted:?}");
        let outcome = eventually(&what, async || {
            let (passed, output, errors) = self.attempt(ULLAGE, line).await?;
            last = output + &errors;
            Ok(wanted.iter().all(|want| last.contains(want)).then_some(passed))
        });
        outcome.await.with_context(|| format!("it said:\n{last}"))
    }

    /// Starts `ullage ui`, and returns it with its `IP:PORT`.
    pub(crate) async fn start_page(&self) -> Result<(Process, String)> {
        let mut command = std::process::Command::new(ULLAGE);
        command.args(["ui", "--listen", "127.0.0.1:0"]);
        let page = self.sandbox.spawn("ui", command)?;
        let address = |log: String| Some(log.split_once("http://")?.1.split_once('/')?.0.to_owned());
        let address = eventually("the page's address", async || Ok(address(page.log()))).await?;
        Ok((page, address))
    }
}
