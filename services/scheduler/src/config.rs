//! The `--config` file.

mod default_scores;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;
use ullage_engine::{
    DefaultScores, Key, LoadAware, Plugins, Policy, PropertyFilter, PropertyScore, Registry, Strategy,
    Weights,
};
use ullage_mesh::Fatal;

use self::default_scores::Switches;
use crate::remote;

const MAX_BYTES: u64 = 1 << 20;
const MAX_PLUGINS: usize = 32;
const MAX_NAME_BYTES: usize = 63;

/// A parsed and validated configuration.
pub(crate) struct Config {
    pub(crate) text: String,
    pub(crate) policy: Policy,
    /// `None` in a file that has other settings and not this one, whose pods go where they did before it existed.
    default_scores: Option<Switches>,
    pub(crate) load_aware: Option<LoadAware>,
    pub(crate) plugins: Plugins,
    /// The remote plugins, in the order in which the engine expects their advice.
    pub(crate) remotes: Vec<remote::Plugin>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    strategy: Option<Strategy>,
    weights: Option<Weights>,
    gpu_resource: Option<Key>,
    #[serde(deserialize_with = "present")]
    default_scores: Option<Option<Switches>>,
    #[serde(deserialize_with = "present")]
    load_aware: Option<Option<LoadAware>>,
    property_filters: Option<Vec<Spanned<Value>>>,
    property_scores: Option<Vec<Spanned<Value>>>,
    /// Absent means every in-tree plugin.
    unit_plugins: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Spanned<String>,
    #[serde(default)]
    args: Mapping,
    /// An empty `remote:` is an error, and does not mean an in-tree plugin.
    #[serde(default, deserialize_with = "present")]
    remote: Option<Mapping>,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// The part of a document that is needed to find which plugin's entry a line is in.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outline {
    unit_plugins: Vec<Spanned<Value>>,
}

/// Values whose types the plugin decides, with their lines.
#[derive(Default, Deserialize)]
struct Mapping(Option<BTreeMap<String, Spanned<Value>>>);

#[derive(Debug, thiserror::Error)]
#[error("cannot use the configuration in {0}")]
struct ConfigError(PathBuf, #[source] Fatal);

pub(crate) fn load(path: Option<&Path>) -> Result<Config, Fatal> {
    let Some(path) = path else { return parse("") };
    Ok(read(path).and_then(|text| parse(&text)).map_err(|error| ConfigError(path.into(), error))?)
}

fn read(path: &Path) -> Result<String, Fatal> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    Ok(String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?)
}

pub(crate) fn parse(text: &str) -> Result<Config, Fatal> {
    let options = serde_saphyr::options! { with_snippet: false };
    let mut documents: Vec<Document> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            match error.location().and_then(|place| plugin_at(place.line(), text)) {
                Some(name) => format!("in or after the unit plugin {name:?}: {message}"),
                None => message,
            }
        })?;
    let document = documents.pop().unwrap_or_default();
    if !documents.is_empty() {
        return Err("it has more than one YAML document".into());
    }
    let default_scores = match &document {
        Document { default_scores: Some(switches), .. } => Some(switches.unwrap_or_default()),
        Document {
            strategy: None,
            weights: None,
            gpu_resource: None,
            default_scores: None,
            load_aware: _,
            property_filters: None,
            property_scores: None,
            unit_plugins: None,
        } => Some(Switches::default()),
        _ => None,
    };
    let policy = Policy {
        strategy: document.strategy.unwrap_or_default(),
        weights: document.weights.unwrap_or_default(),
        gpu_resource: document.gpu_resource.map_or(Policy::GPU_RESOURCE.into(), |Key(name)| name),
        filters: rules::<PropertyFilter>("propertyFilters", document.property_filters)?,
        scores: rules::<PropertyScore>("propertyScores", document.property_scores)?,
    };
    let registry = Registry::in_tree();
    let mut config = Config {
        text: text.into(),
        policy,
        default_scores,
        load_aware: document.load_aware.map(Option::unwrap_or_default),
        plugins: Plugins::default(),
        remotes: Vec::new(),
    };
    match document.unit_plugins {
        None => config.plugins = registry.enable_all()?,
        Some(entries) if entries.len() > MAX_PLUGINS => {
            return Err(format!("it lists more than {MAX_PLUGINS} unit plugins").into());
        }
        Some(entries) => {
            for entry in entries {
                let name_line = entry.name.referenced.line();
                config.add(entry, &registry).map_err(|error| {
                    format!("line {}: {}", error.line.unwrap_or(name_line), error.message)
                })?;
            }
        }
    }
    Ok(config)
}

fn plugin_at(line: u64, text: &str) -> Option<String> {
    let Outline { unit_plugins } = serde_saphyr::from_str(text).ok()?;
    let entry = unit_plugins.into_iter().rfind(|entry| entry.referenced.line() <= line)?.value;
    entry["name"].as_str().or(entry.as_str()).map(Into::into)
}

fn rules<T: DeserializeOwned>(key: &str, listed: Option<Vec<Spanned<Value>>>) -> Result<Vec<T>, String> {
    let listed = listed.unwrap_or_default();
    if listed.len() > Policy::MAX_SCORES {
        return Err(format!("{key} has more than {} entries", Policy::MAX_SCORES));
    }
    let rule = |rule: Spanned<Value>| {
        serde_json::from_value(rule.value)
            .map_err(|error| format!("line {}: in {key}: {error}", rule.referenced.line()))
    };
    listed.into_iter().map(rule).collect()
}

/// An error in one entry of `unitPlugins`.
struct EntryError {
    /// The line of the bad key. `None` if the error is about the whole entry.
    line: Option<u64>,
    message: String,
}

impl EntryError {
    fn new(message: impl ToString) -> Self {
        Self { line: None, message: message.to_string() }
    }
}

impl Config {
    pub(crate) fn default_scores(&self, strategy: Strategy) -> DefaultScores {
        self.default_scores.map(|switches| switches.under(strategy)).unwrap_or_default()
    }

    /// Whether the file turns off the strategy's default scores only by not mentioning them.
    pub(crate) fn omits_default_scores(&self, strategy: Strategy) -> bool {
        self.default_scores.is_none() && DefaultScores::for_strategy(strategy) != DefaultScores::default()
    }

    fn add(&mut self, Entry { name, args, remote }: Entry, registry: &Registry) -> Result<(), EntryError> {
        let name = name.value;
        let Some(remote) = remote else {
            return registry.enable(&mut self.plugins, &name, args.to_json()).map_err(|error| match registry
                .path_to_bad_argument(&name, args.to_json())
            {
                Some(path) => args.error_at(&path, error),
                None => EntryError::new(error),
            });
        };
        check_remote_name(&name, registry)
            .map_err(|rule| EntryError::new(format!("the name of the remote unit plugin {name:?} {rule}")))?;
        let settings = serde_path_to_error::deserialize(remote.to_json()).map_err(|error| {
            let message = format!("unit plugin {name:?} has bad remote settings: {}", error.inner());
            remote.error_at(error.path(), message)
        })?;
        self.plugins.push_advised(&name).map_err(EntryError::new)?;
        self.remotes.push(remote::Plugin { name, settings, args_json: args.to_json().to_string() });
        Ok(())
    }
}

fn check_remote_name(name: &str, registry: &Registry) -> Result<(), String> {
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        return Err("may have only letters, digits, '-', '_' and '.'".into());
    }
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(format!("must have 1 to {MAX_NAME_BYTES} characters"));
    }
    if registry.names().any(|known| known == name) {
        return Err("is taken by an in-tree plugin".into());
    }
    Ok(())
}

impl Mapping {
    fn to_json(&self) -> Value {
        Value::Object(
            self.0.iter().flatten().map(|(key, value)| (key.clone(), value.value.clone())).collect(),
        )
    }

    /// An error with the key that `path` starts at, and that key's line. A missing field has an empty path.
    fn error_at(&self, path: &serde_path_to_error::Path, message: impl Display) -> EntryError {
        let Some(Segment::Map { key }) = path.iter().next() else { return EntryError::new(message) };
        let value = self.0.as_ref().and_then(|entries| entries.get(key));
        EntryError {
            line: value.map(|value| value.referenced.line()),
            message: format!("{message} (in {key:?})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_users_save_it() {
        for (text, want) in [
            ("", None),
            ("# nothing yet\n", None),
            (
                "\u{feff}---\r\nstrategy: pack # dense\r\nunitPlugins:\r\n  - name: Noop\r\n---\r\n",
                Some(Strategy::Pack),
            ),
            (
                r#"{"strategy": "spread", "unitPlugins": [{"name": "Noop", "args": {}}]}"#,
                Some(Strategy::Spread),
            ),
        ] {
            assert_eq!(parse(text).unwrap().policy.strategy, want.unwrap_or_default(), "{text}");
        }
    }

    #[test]
    fn default_scores_are_on_under_spread_unless_a_file_turns_them_off_or_has_only_other_settings() {
        for (text, strategy, want, is_omitted) in [
            ("", Strategy::Spread, [true; 3], false),
            ("{}\n", Strategy::Spread, [true; 3], false),
            ("loadAware:", Strategy::Spread, [true; 3], false),
            ("loadAware: {cpuThresholdPercent: '65'}", Strategy::Spread, [true; 3], false),
            ("{}\n", Strategy::Pack, [false; 3], false),
            ("strategy: spread", Strategy::Spread, [false; 3], true),
            ("strategy: pack", Strategy::Pack, [false; 3], false),
            ("unitPlugins: []", Strategy::Spread, [false; 3], true),
            ("unitPlugins: []\ndefaultScores: {}", Strategy::Spread, [true; 3], false),
            ("defaultScores:\nunitPlugins: []", Strategy::Spread, [true; 3], false),
            ("defaultScores: {spreadReplicas: false}", Strategy::Spread, [false, true, true], false),
            ("defaultScores: {packGpus: false}", Strategy::Spread, [true, false, true], false),
            ("defaultScores: {avoidGpuNodes: false}", Strategy::Spread, [true, true, false], false),
            ("defaultScores: {avoidGpuNodes: true}", Strategy::Pack, [false, false, true], false),
        ] {
            let config = parse(text).unwrap();
            let scores = config.default_scores(strategy);
            assert_eq!([scores.spread_replicas, scores.pack_gpus, scores.avoid_gpu_nodes], want, "{text}");
            assert_eq!(config.omits_default_scores(strategy), is_omitted, "{text}");
        }
    }

    #[test]
    fn a_remote_plugin_gets_its_arguments_as_json() {
        let text = "unitPlugins:\n- name: p\n  args: {pools: [a, b]}\n  remote: {address: 'unix:/p.sock'}\n";
        assert_eq!(parse(text).unwrap().remotes[0].args_json, r#"{"pools":["a","b"]}"#);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let remote = |settings| format!("unitPlugins:\n- name: p\n  remote:\n    {settings}\n");
        for (text, wants) in [
            ("unitPlugins:\n- name: Noop\n- name: Nope\n", ["line 3", "no unit plugin \"Nope\""]),
            ("unitPlugins:\n- name: Noop\n  args: {x: 1}\n", ["line 3", "\"Noop\" has bad arguments"]),
            (
                "unitPlugins:\n- name: VirtualKubelet\n  args:\n    labelKey: a\n    labelValue: [b]\n",
                [
                    "line 5",
                    "\"VirtualKubelet\" has bad arguments: invalid type: sequence, expected a string (in \"labelValue\")",
                ],
            ),
            ("unitPlugins:\n- name: Noop\n- name: Noop\n", ["line 3", "\"Noop\" is listed twice"]),
            ("unitPlugins:\n- name: p\n  remote: {}\n", ["line 2", "\"p\" has bad remote settings: missing"]),
            (
                "unitPlugins:\n- name: Noop\n  remote: {address: 'unix:a'}\n",
                ["line 2", "taken by an in-tree"],
            ),
            (
                "unitPlugins:\n- name: a b\n  remote: {address: 'unix:a'}\n",
                ["line 2", "may have only letters"],
            ),
            ("unitPlugins:\n- name: ''\n  remote: {address: 'unix:a'}\n", ["line 2", "1 to 63 characters"]),
            (&remote("address: unix:a\n    retries: 1"), ["line 5", "unknown field `retries`"]),
            (&remote("address: nowhere"), ["line 4", "expected host:port"]),
            (&remote("address: unix:a\n    timeout: 1m"), ["line 5", "from 1ms to 10s"]),
            (&remote("address: unix:a\n    failurePolicy: ignore"), ["line 5", "`Fail` or `Ignore`"]),
            (&remote("address: unix:a\n    maxInFlight: 0"), ["line 5", "from 1 to 255"]),
            ("unitPlugins:\n- name: p\n  remote:\n", ["line 2", "missing field `address`"]),
            ("unitPlugins:\n- name: Noop\n  args: [a]\n", ["line 3", "unit plugin \"Noop\""]),
            (
                "unitPlugins:\n- name: JobLevelAffinity\n  args: {gpuResource: a b}\n",
                ["line 3", "expected a name"],
            ),
            ("weights:\n  taints: 101\n", ["line 2", "from 0 to 100"]),
            ("defaultScores:\n  packGPUs: false\n", ["line 2", "unknown field `packGPUs`"]),
            ("defaultScores:\n  packGpus: 2\n", ["line 2", "bool"]),
            ("loadAware:\n  cpuThresholdPercent: 65%\n", ["line 2", "a whole number from 0 to 100"]),
            ("loadAware:\n  cpu: 65\n", ["line 2", "unknown field `cpu`"]),
            ("weights:\n  taints: 0.5\n", ["line 2", "a whole number"]),
            ("propertyFilters:\n- {name: heat}\n", ["line 2", "needs min, max or oneOf"]),
            ("propertyScores:\n- {name: heat, worst: hot, best: 0}\n", ["line 2", "expected a number"]),
            ("\nstrategy: tight\n", ["line 2", "unknown variant `tight`, expected one of spread, pack"]),
            ("plugins: []\n", ["line 1", "unknown field `plugins`"]),
            ("strategy: pack\n---\nstrategy: spread\n", ["more than one", "YAML document"]),
            (&format!("unitPlugins:\n- args: {}", "[".repeat(100_000)), ["line 2", "expected mapping start"]),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(wants.iter().all(|want| error.contains(want)), "{error}");
        }
    }
}
