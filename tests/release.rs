//! What each release offered and stored still works. Its files are under `releases/`, and never change.
//!
//! The tests that need an API server, Python or Helm are the `release` tier.

mod flags;
mod python;
mod queues;
mod scenario;
mod stored;
mod values;

#[rustfmt::skip]
#[allow(clippy::all, deprecated, reason = "it cannot be edited to suit a newer compiler or library")]
#[path = "releases/v1/program.rs"]
mod v1_program;
#[rustfmt::skip]
#[allow(clippy::all, deprecated, reason = "it cannot be edited to suit a newer compiler or library")]
#[path = "releases/v2/program.rs"]
mod v2_program;

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::*;

const RELEASES: [Release; 2] = [Release("v1"), Release("v2")];

/// Statements such as `--listen has the variable ULLAGE_LISTEN`. A later release may only add to them.
type Facts = BTreeSet<String>;

#[derive(Clone, Copy)]
struct Release(&'static str);

impl Release {
    fn path(self, file: &str) -> String {
        format!("{}/../../tests/releases/{}/{file}", env!("CARGO_MANIFEST_DIR"), self.0)
    }

    fn read(self, file: &str) -> Result<String> {
        fs::read_to_string(self.path(file)).with_context(|| format!("cannot read {}/{file}", self.0))
    }

    /// The names of the files in `dir`, without their extensions.
    fn list(self, dir: &str) -> Result<Vec<String>> {
        let stem = |entry: fs::DirEntry| Some(entry.path().file_stem()?.to_str()?.to_owned());
        let entries =
            fs::read_dir(self.path(dir)).with_context(|| format!("cannot list {}/{dir}", self.0))?;
        let names = Vec::from_iter(entries.flatten().filter_map(stem));
        ensure!(!names.is_empty(), "{}/{dir} is empty", self.0);
        Ok(names)
    }

    /// Fails unless the `facts` of this release's `file` are all among those of `today`.
    fn holds(self, file: &str, today: &str, facts: impl Fn(&str) -> Result<Facts>) -> Result<()> {
        let (then, now) = (facts(&self.read(file)?)?, facts(today)?);
        ensure!(!then.is_empty(), "nothing was understood of {}/{file}", self.0);
        let lost = Vec::from_iter(then.difference(&now));
        ensure!(lost.is_empty(), "no longer true of {}/{file}: {lost:#?}", self.0);
        Ok(())
    }
}

/// Saves what today's code gave, for the next release to keep.
fn record(file: &str, text: &str) -> Result<()> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("release").join(file);
    fs::create_dir_all(path.parent().unwrap())?;
    Ok(fs::write(path, text)?)
}

fn recorded(file: &str) -> Result<String> {
    let path = format!("{}/release/{file}", env!("CARGO_TARGET_TMPDIR"));
    fs::read_to_string(path).with_context(|| format!("nothing records {file} any more"))
}

/// Every value within `value`, with a path such as `.nodes[].name`.
fn walk<'a>(path: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
    let within: Vec<_> = match value {
        Value::Array(items) => items.iter().flat_map(|item| walk(&format!("{path}[]"), item)).collect(),
        Value::Object(all) => all.iter().flat_map(|(key, it)| walk(&format!("{path}.{key}"), it)).collect(),
        _ => Vec::new(),
    };
    [vec![(path.into(), value)], within].concat()
}

/// Each field, and its type unless it is null.
fn fields(value: &Value) -> Facts {
    let facts = walk("", value).into_iter().flat_map(|(path, value)| {
        let kind = match value {
            Value::Null => None,
            Value::Bool(_) => Some("a boolean"),
            Value::Number(number) if number.is_f64() => Some("a fraction"),
            Value::Number(_) => Some("an integer"),
            Value::String(_) => Some("a string"),
            Value::Array(_) => Some("an array"),
            Value::Object(_) => Some("an object"),
        };
        [kind.map(|kind| format!("{path} is {kind}")), Some(format!("{path} exists"))]
    });
    facts.flatten().collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// All that `program` prints before it succeeds. No `ULLAGE_*` variable reaches it.
fn run(program: &str, args: &[&str]) -> Result<String> {
    let mut command = std::process::Command::new(program);
    command.args(args).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let output = command.env("KUBECONFIG", "/dev/null").output();
    let output = output.with_context(|| format!("cannot run {program}; `.ci/run release` installs it"))?;
    ensure!(output.status.success(), "{args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
fn every_kept_release_is_checked() -> Result<()> {
    let kept = BTreeSet::from_iter(RELEASES[0].list("..")?);
    assert_eq!(kept, RELEASES.map(|release| release.0.to_owned()).into());
    Ok(())
}

#[test]
fn a_schedulers_configuration_gives_the_same_placements() -> Result<()> {
    for release in RELEASES {
        let [config, cluster, pods] =
            ["config", "cluster", "pods"].map(|name| release.path(&format!("scheduler/{name}.yaml")));
        let args = ["simulate", "-o", "json", "--config", &config, "--cluster", &cluster, "-f", &pods];
        let answer = run(ULLAGE, &args)?;
        record("scheduler/placements.json", &answer)?;
        release.holds("scheduler/placements.json", &answer, |text| {
            let answer: Value = serde_json::from_str(text)?;
            let placements = items(&answer["units"]).iter().flat_map(|unit| items(&unit["placements"]));
            let placed = placements.map(|it| format!("{} goes to {}", it["pod"], it["node"]));
            Ok(placed.chain([format!("{} wait", answer["waiting"])]).collect())
        })?;
    }
    Ok(())
}
