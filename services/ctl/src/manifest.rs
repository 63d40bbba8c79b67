//! Reads Kubernetes objects from files, as users and their tools save them.

mod kubectl;
mod outline;

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    path::Path,
    rc::Rc,
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use serde::de::DeserializeOwned;
use serde_json::Value;
use ullage_k8s::queue::QueueFormat;
use ullage_mesh::clip;
use ullage_model::{Quantity, QuantityError};

/// The only version of `resource.k8s.io` that is read.
pub(crate) const DEVICES_VERSION: &str = "resource.k8s.io/v1";
const MAX_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 10_000_000;
const MAX_YAML_LINES: usize = 4_000_000;
/// The fields whose values are lists of quantities.
const AMOUNTS: [&str; 6] = ["requests", "limits", "overhead", "allocatable", "capacity", "minResources"];

struct Source {
    name: String,
    text: String,
}

/// A Kubernetes object from a file. It is known to have an `apiVersion`, a `kind` and a name.
#[derive(Clone)]
pub(crate) struct Object {
    pub(crate) value: Value,
    source: Rc<Source>,
    /// A JSON pointer to the object among its file's documents.
    at: String,
}

/// Reads the objects in a file, or as kubectl does in a directory's YAML and JSON files. `-` is standard input.
pub(crate) fn read(path: &Path) -> Result<Vec<Object>> {
    if path == Path::new("-") {
        return read_from("standard input".into(), io::stdin());
    }
    let name = path.display().to_string();
    if path.is_dir() {
        return read_directory(path);
    }
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    read_from(name, file)
}

fn read_directory(path: &Path) -> Result<Vec<Object>> {
    let name = path.display();
    let entries =
        path.read_dir().and_then(|all| all.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>());
    let mut files = entries.with_context(|| format!("cannot read {name}"))?;
    let is_manifest =
        |ending: &OsStr| ["yaml", "yml", "json"].iter().any(|it| ending.eq_ignore_ascii_case(it));
    files.retain(|file| file.is_file() && file.extension().is_some_and(is_manifest));
    ensure!(!files.is_empty(), "the directory {name} has no .yaml, .yml or .json file");
    let bytes = files.iter().flat_map(|file| file.metadata()).map(|it| it.len()).fold(0, u64::saturating_add);
    ensure!(
        bytes <= MAX_BYTES as u64,
        "the manifests in {name} are larger than {} MiB together",
        MAX_BYTES >> 20
    );
    files.sort();
    let mut objects = Vec::new();
    for file in &files {
        objects.extend(read(file)?);
    }
    Ok(objects)
}

pub(crate) fn read_from(name: String, reader: impl Read) -> Result<Vec<Object>> {
    let text = read_text(reader).with_context(|| format!("cannot read {name}"))?;
    parse(name, text)
}

/// Reads UTF-8, or the UTF-16 that Windows PowerShell's `>` writes.
fn read_text(reader: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    // A byte-order mark overrides the encoding, and is removed.
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    let mut text = text.into_owned();
    // A newline that `echo >>` appended to UTF-16 is half a character.
    if bytes.ends_with(b"\n") && text.ends_with('\u{fffd}') {
        text.pop();
    }
    if has_errors && let Some((valid, _)) = text.split_once('\u{fffd}') {
        bail!("line {} is not UTF-8 text; save it as UTF-8", valid.split('\n').count());
    }
    Ok(text)
}

pub(crate) fn parse(name: String, mut text: String) -> Result<Vec<Object>> {
    // Files that were joined with `cat` may each have brought a byte-order mark.
    if text.contains("\n\u{feff}") {
        text = text.replace("\n\u{feff}", "\n");
    }
    let documents = documents(&text).map_err(|error| anyhow!("{name}: {}", clip(&error.to_string())))?;
    let source = Rc::new(Source { name, text });
    let mut objects = Vec::new();
    for (index, mut value) in documents.into_iter().enumerate() {
        kubectl::make_numbers_whole(&mut value);
        Object { value, source: source.clone(), at: format!("/{index}") }.flatten_into(&mut objects)?;
    }
    Ok(objects)
}

/// JSON is tried first, as it is faster and its values may follow each other with nothing between.
fn documents(text: &str) -> Result<Vec<Value>> {
    let as_yaml = || {
        // Each line of a dump has two values, and the parser would take long to count that many.
        let lines = text.bytes().filter(|&byte| byte == b'\n').count();
        ensure!(
            lines <= MAX_YAML_LINES,
            "it has over {MAX_YAML_LINES} lines of YAML; save it as JSON, with `-o json`"
        );
        yaml(text).map(|documents| outline::with_text_restored(documents, text))
    };
    if !text.trim_start().starts_with(['{', '[']) {
        return as_yaml();
    }
    match serde_json::Deserializer::from_str(text).into_iter().collect() {
        Ok(documents) => Ok(documents),
        Err(error) => as_yaml().or_else(|other| bail!("as JSON, {error}; as YAML, {other}")),
    }
}

fn yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let budget = serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_nodes: MAX_VALUES,
        max_events: 2 * MAX_VALUES,
        max_documents: MAX_VALUES,
        max_total_scalar_bytes: MAX_BYTES,
        enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: budget,
        // As kubectl reads `defaultMode: 0644`.
        legacy_octal_numbers: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| match error {
            serde_saphyr::Error::Budget { location, .. } => anyhow!(
                "by line {}, it has over {MAX_VALUES} values, nests deeper than {MAX_DEPTH} or has too many anchors or aliases",
                location.line()
            ),
            _ => anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
        })
}

/// The items of a list, or none.
pub(crate) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A key as part of a JSON pointer.
pub(crate) fn step(key: &str) -> String {
    format!("/{}", key.replace('~', "~0").replace('/', "~1"))
}

impl Object {
    pub(crate) fn is(&self, api_version: &str, kind: &str) -> bool {
        self.value["kind"] == kind && self.value["apiVersion"] == api_version
    }

    /// The object's format, if it is a queue or a quota.
    pub(crate) fn queue_format(&self) -> Option<QueueFormat> {
        QueueFormat::ALL.iter().copied().find(|it| self.is(&it.resource().api_version, &it.resource().kind))
    }

    pub(crate) fn is_claim(&self) -> bool {
        self.is("v1", "PersistentVolumeClaim")
    }

    pub(crate) fn name(&self) -> &str {
        let metadata = &self.value["metadata"];
        metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default()
    }

    pub(crate) fn title(&self) -> String {
        format!("{} {}", self.value["kind"].as_str().unwrap_or("the object"), self.name()).trim_end().into()
    }

    /// An error that names the file, the line and the field. `at` is a JSON pointer into the object.
    pub(crate) fn error_at(&self, at: &str, why: &str) -> Error {
        let line = outline::line_of(&self.source.text, &format!("{}{at}", self.at));
        let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
        anyhow!("{}{line}: {}", self.source.name, clip(&format!("{}: {why}", self.place(at))))
    }

    /// Where kubectl would read the object's file otherwise.
    pub(crate) fn warning_for_file(&self) -> Option<String> {
        let line = kubectl::late_merge_key(&self.source.text)?;
        Some(format!(
            "{}, line {line}: kubectl lets `<<` override the fields before it, and this command does not; put it first",
            self.file()
        ))
    }

    pub(crate) fn file(&self) -> &str {
        &self.source.name
    }

    /// Describes a field, as in `Pod web, spec.containers.0`.
    pub(crate) fn place(&self, at: &str) -> String {
        let field = at.replacen('/', ", ", 1).replace('/', ".").replace("~1", "/").replace("~0", "~");
        self.title() + &field
    }

    /// A `List` gives its items. The API server's own lists, such as `PodList`, leave out the items' kind.
    fn flatten_into(mut self, objects: &mut Vec<Self>) -> Result<()> {
        let item_kind =
            self.value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(String::from);
        let version = self.value["apiVersion"].clone();
        let source = self.source.clone();
        let (items, at) = match (&mut self.value, &item_kind) {
            (Value::Null, _) => return Ok(()),
            (Value::Array(items), _) => (std::mem::take(items), self.at),
            (list, Some(_)) if list.get("items").is_some() => match list["items"].take() {
                Value::Array(items) => (items, self.at + "/items"),
                Value::Null => return Ok(()),
                _ => return Err(self.error_at("/items", "expected a list")),
            },
            _ => {
                self.check()?;
                objects.push(self);
                return Ok(());
            }
        };
        for (index, mut value) in items.into_iter().enumerate() {
            if let (Value::Object(item), Some(kind)) =
                (&mut value, item_kind.as_deref().filter(|it| !it.is_empty()))
            {
                item.entry("kind").or_insert(kind.into());
                item.entry("apiVersion").or_insert(version.clone());
            }
            Self { value, source: source.clone(), at: format!("{at}/{index}") }.flatten_into(objects)?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if !self.value["apiVersion"].is_string() || !self.value["kind"].is_string() {
            return Err(self.error_at("", "expected a Kubernetes object, with apiVersion and kind"));
        }
        match self.name() {
            "" => Err(self.error_at("/metadata/name", "expected a name, in quotes if it is a number")),
            _ => Ok(()),
        }
    }

    /// Turns quantities that are bare numbers into strings, as the API server does, and refuses invalid ones.
    pub(crate) fn normalize(&mut self) -> Result<()> {
        // These have other shapes under the same keys, and their decoders take numbers.
        if self.value["apiVersion"] == DEVICES_VERSION {
            return Ok(());
        }
        // Kubernetes checks no custom resource's quantities, and the cache has its own rules for them.
        let is_strict = self.value["kind"] != "CustomNodeResource";
        normalize(&mut self.value, is_strict).map_err(|(at, why)| self.error_at(&at, &why))
    }
}

fn normalize(value: &mut Value, is_strict: bool) -> Result<(), (String, String)> {
    let within = |key: &str, outcome: Result<(), (String, String)>| {
        outcome.map_err(|(at, why)| (step(key) + &at, why))
    };
    match value {
        Value::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
            normalize(item, is_strict).or_else(|error| within(&index.to_string(), Err(error)))
        }),
        Value::Object(fields) => fields.iter_mut().try_for_each(|(key, field)| {
            let outcome = match (key.as_str(), field) {
                ("metadata", _) => Ok(()),
                ("sizeLimit" | "divisor", amount) => quantity(amount, is_strict),
                (key, Value::Object(amounts)) if AMOUNTS.contains(&key) => amounts
                    .iter_mut()
                    .try_for_each(|(name, amount)| within(name, quantity(amount, is_strict))),
                (_, field) => normalize(field, is_strict),
            };
            within(key, outcome)
        }),
        _ => Ok(()),
    }
}

fn quantity(value: &mut Value, is_strict: bool) -> Result<(), (String, String)> {
    match value {
        Value::Number(number) => *value = number.to_string().into(),
        Value::Null => *value = "0".into(),
        _ => {}
    }
    let parsed = value
        .as_str()
        .ok_or(QuantityError::Malformed)
        .and_then(|text| text.parse::<Quantity>()?.amount_of(""));
    match parsed {
        Err(error) if is_strict && error != QuantityError::TooLarge => {
            Err((String::new(), format!("{value} {error}")))
        }
        _ => Ok(()),
    }
}
