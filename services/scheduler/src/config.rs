//! The `--config` file.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;
use serde_saphyr::Spanned;
use ullage_engine::{
    Key, Plugins, Policy, PropertyFilter, PropertyScore, Registry, RegistryError, Strategy, Weights,
};
use ullage_mesh::Fatal;

use crate::remote;

const MAX_BYTES: u64 = 1 << 20;
const MAX_PLUGINS: usize = 32;
const MAX_NAME_BYTES: usize = 63;
/// In a longer mapping, the key that is wrong is not looked for.
const MAX_BLAMED_KEYS: usize = 64;

pub(crate) struct Config {
    pub(crate) text: String,
    pub(crate) policy: Policy,
    pub(crate) plugins: Plugins,
    /// One for each advised plugin, in order.
    pub(crate) remotes: Vec<remote::Plugin>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    strategy: Option<Strategy>,
    weights: Option<Weights>,
    gpu_resource: Option<Key>,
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
    /// An empty one is not an absent one.
    #[serde(default, deserialize_with = "present")]
    remote: Option<Mapping>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Mapping>, D::Error> {
    Mapping::deserialize(deserializer).map(Some)
}

/// As much of a document as it takes to say whose entry a line is in.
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
    let policy = Policy {
        strategy: document.strategy.unwrap_or_default(),
        weights: document.weights.unwrap_or_default(),
        gpu_resource: document.gpu_resource.map_or(Policy::GPU_RESOURCE.into(), |Key(name)| name),
        filters: rules::<PropertyFilter>("propertyFilters", document.property_filters)?,
        scores: rules::<PropertyScore>("propertyScores", document.property_scores)?,
    };
    let (registry, mut config) = (
        Registry::in_tree(),
        Config { text: text.into(), policy, plugins: Plugins::default(), remotes: Vec::new() },
    );
    match document.unit_plugins {
        None => config.plugins = registry.enable_all()?,
        Some(entries) if entries.len() > MAX_PLUGINS => {
            return Err(format!("it lists more than {MAX_PLUGINS} unit plugins").into());
        }
        Some(entries) => {
            for entry in entries {
                let own_line = entry.name.referenced.line();
                config
                    .add(entry, &registry)
                    .map_err(|(line, error)| format!("line {}: {error}", line.unwrap_or(own_line)))?;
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

/// What is wrong, and its line if that is not the one with the plugin's name.
type Mistake = (Option<u64>, String);

impl Config {
    fn add(&mut self, Entry { name, args, remote }: Entry, registry: &Registry) -> Result<(), Mistake> {
        let (name, here) = (name.value, |error: RegistryError| (None, error.to_string()));
        let Some(remote) = remote else {
            args.read(|args| {
                registry.enable(&mut Plugins::default(), &name, args).map_err(|e| e.to_string())
            })?;
            return registry.enable(&mut self.plugins, &name, args.without(None)).map_err(here);
        };
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain
            || !(1..=MAX_NAME_BYTES).contains(&name.len())
            || registry.names().any(|known| known == name)
        {
            let rule = format!(
                "1 to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.', and not an in-tree plugin's"
            );
            return Err((None, format!("the name of the remote unit plugin {name:?} must be {rule}")));
        }
        let settings = remote.read(|settings| {
            serde_json::from_value(settings)
                .map_err(|error| format!("unit plugin {name:?} has bad remote settings: {error}"))
        })?;
        self.plugins.push_advised(&name).map_err(here)?;
        self.remotes.push(remote::Plugin { name, settings, args_json: args.without(None).to_string() });
        Ok(())
    }
}

impl Mapping {
    fn without(&self, left_out: Option<&String>) -> Value {
        let kept = self.0.iter().flatten().filter(|(key, _)| Some(*key) != left_out);
        Value::Object(kept.map(|(key, value)| (key.clone(), value.value.clone())).collect())
    }

    /// An error is blamed on the key without which it would be another.
    fn read<T>(&self, read: impl Fn(Value) -> Result<T, String>) -> Result<T, Mistake> {
        read(self.without(None)).map_err(|error| {
            let mut entries = self.0.iter().filter(|entries| entries.len() <= MAX_BLAMED_KEYS).flatten();
            match entries.find(|(key, _)| read(self.without(Some(key))).err().as_ref() != Some(&error)) {
                Some((key, value)) => (Some(value.referenced.line()), format!("{error} (in {key:?})")),
                None => (None, error),
            }
        })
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
                ["line 5", "\"VirtualKubelet\" has bad arguments"],
            ),
            ("unitPlugins:\n- name: Noop\n- name: Noop\n", ["line 3", "\"Noop\" is listed twice"]),
            ("unitPlugins:\n- name: p\n  remote: {}\n", ["line 2", "\"p\" has bad remote settings: missing"]),
            ("unitPlugins:\n- name: Noop\n  remote: {address: 'unix:a'}\n", ["line 2", "not an in-tree"]),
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
            ("weights:\n  taints: 0.5\n", ["line 2", "a whole number"]),
            ("propertyFilters:\n- {name: heat}\n", ["line 2", "needs min, max or oneOf"]),
            ("propertyScores:\n- {name: heat, worst: hot, best: 0}\n", ["line 2", "expected a number"]),
            ("\nstrategy: tight\n", ["line 2", "tight"]),
            ("plugins: []\n", ["line 1", "plugins"]),
            ("strategy: pack\n---\nstrategy: spread\n", ["more than one", "document"]),
            (&format!("unitPlugins:\n- args: {}", "[".repeat(100_000)), ["line 2", ""]),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(wants.iter().all(|want| error.contains(want)), "{error}");
        }
    }
}
