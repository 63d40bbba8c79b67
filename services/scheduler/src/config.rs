//! The `--config` file.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_saphyr::Spanned;
use ullage_engine::{Engine, Plugins, Registry, Strategy};
use ullage_mesh::Fatal;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Config {
    strategy: Option<Strategy>,
    /// Absent means every in-tree plugin.
    unit_plugins: Option<Vec<PluginConfig>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PluginConfig {
    name: Spanned<String>,
    #[serde(default)]
    args: serde_json::Value,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the configuration in {0}")]
struct ConfigError(PathBuf, #[source] Fatal);

/// The engine that the file describes. A `strategy` from the command line wins over the file's.
pub(crate) fn engine(path: Option<&Path>, strategy: Option<Strategy>) -> Result<Engine, Fatal> {
    let (configured, plugins) = match path {
        Some(path) => {
            read(path).and_then(|text| parse(&text)).map_err(|error| ConfigError(path.into(), error))?
        }
        None => parse("")?,
    };
    Ok(Engine::new(strategy.or(configured).unwrap_or_default(), plugins))
}

fn read(path: &Path) -> Result<String, Fatal> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    Ok(String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?)
}

fn parse(text: &str) -> Result<(Option<Strategy>, Plugins), Fatal> {
    let options = serde_saphyr::options! { with_snippet: false };
    let mut documents: Vec<Config> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))?;
    let config = documents.pop().unwrap_or_default();
    if !documents.is_empty() {
        return Err("it has more than one YAML document".into());
    }
    let registry = Registry::in_tree();
    let Some(listed) = config.unit_plugins else { return Ok((config.strategy, registry.enable_all()?)) };
    let mut plugins = Plugins::default();
    for PluginConfig { name, args } in listed {
        let line = name.referenced.line();
        registry.enable(&mut plugins, &name.value, args).map_err(|error| format!("line {line}: {error}"))?;
    }
    Ok((config.strategy, plugins))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it() {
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
            assert_eq!(parse(text).unwrap().0, want, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, wants) in [
            ("unitPlugins:\n- name: Noop\n- name: Nope\n", ["line 3", "no unit plugin \"Nope\""]),
            ("unitPlugins:\n- name: Noop\n  args: {x: 1}\n", ["line 2", "\"Noop\" has bad arguments"]),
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
