//! The pods and claims that controllers would make of a workload.

use anyhow::{Error, Result};
use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::Pod,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use crate::manifest::{Object, step};

pub(super) const KINDS: &str = "Pod, Deployment, ReplicaSet, StatefulSet or Job";
/// Kubernetes stores nothing larger.
const MAX_BYTES: usize = 3 << 19;

/// A pod, or a controller that makes `count` pods from a template.
pub(super) struct Workload {
    pub(super) object: Object,
    pub(super) count: usize,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Pod,
    Deployment,
    ReplicaSet,
    StatefulSet,
    Job,
}

impl Kind {
    /// Also matches a version that Kubernetes no longer serves, so that the error can name it.
    fn of(object: &Object) -> Option<Self> {
        // Only custom resources' groups have a dot.
        if object.value["apiVersion"].as_str()?.contains('.') {
            return None;
        }
        Some(match object.value["kind"].as_str()? {
            "Pod" => Self::Pod,
            "Deployment" => Self::Deployment,
            "ReplicaSet" => Self::ReplicaSet,
            "StatefulSet" => Self::StatefulSet,
            "Job" => Self::Job,
            _ => return None,
        })
    }

    /// A JSON pointer to the pod template.
    fn template(self) -> &'static str {
        if self == Self::Pod { "" } else { "/spec/template" }
    }
}

impl Workload {
    pub(super) fn is_workload(object: &Object) -> bool {
        Kind::of(object).is_some()
    }

    pub(super) fn new(mut object: Object, notes: &mut Vec<String>) -> Result<Self> {
        let kind = Kind::of(&object).ok_or_else(|| object.error_at("", &format!("expected a {KINDS}")))?;
        if let Some(fields) = object.value.as_object_mut() {
            fields.remove("status");
        }
        if object.value.to_string().len() > MAX_BYTES {
            return Err(object.error_at("", "it is larger than 1.5 MiB"));
        }
        object.normalize()?;
        match kind {
            Kind::Pod => check::<Pod>(&object, notes),
            Kind::Deployment => check::<Deployment>(&object, notes),
            Kind::ReplicaSet => check::<ReplicaSet>(&object, notes),
            Kind::StatefulSet => check::<StatefulSet>(&object, notes),
            Kind::Job => check::<Job>(&object, notes),
        }?;
        let number = |field: &str| match object.value["spec"][field].as_i64() {
            Some(..0) => Err(object.error_at(&format!("/spec/{field}"), "it must not be negative")),
            other => Ok(other.map(|number| number as usize)),
        };
        let count = match kind {
            Kind::Pod => 1,
            Kind::Job => {
                number("parallelism")?.unwrap_or(1).min(number("completions")?.unwrap_or(usize::MAX))
            }
            _ => number("replicas")?.unwrap_or(1),
        };
        let mut workload = Self { object, count, kind };
        workload.check_template(notes)?;
        Ok(workload)
    }

    fn check_template(&mut self, notes: &mut Vec<String>) -> Result<()> {
        let title = self.object.title();
        let at = format!("{}/spec", self.kind.template());
        let spec = self.object.value.pointer_mut(&at).and_then(Value::as_object_mut);
        let Some(spec) = spec.filter(|spec| spec.get("containers").is_some_and(|all| all.get(0).is_some()))
        else {
            return Err(self.error_at("/spec/containers", "a pod needs a container"));
        };
        let is_set = |value: &Value| !value.is_null() && *value != json!([]) && value != "";
        for field in ["nodeName", "schedulingGates"] {
            if spec.remove(field).as_ref().is_some_and(is_set) {
                notes.push(format!("{title} is placed as if it had no {field}"));
            }
        }
        if spec.get("runtimeClassName").is_some_and(is_set) && !spec.contains_key("overhead") {
            notes.push(format!(
                "{title} has a RuntimeClass, whose overhead and node selector are not applied"
            ));
        }
        Ok(())
    }

    /// `at` is a JSON pointer into one of its pods.
    pub(super) fn error_at(&self, at: &str, why: &str) -> Error {
        self.object.error_at(&format!("{}{at}", self.kind.template()), why)
    }

    /// Where Kubernetes would make up a name, the pod has its index.
    pub(super) fn pod(&self, index: usize, default_namespace: &str) -> Value {
        let own = &self.object.value;
        let owner = self.object.name();
        let template = own.pointer(self.kind.template()).unwrap_or(own);
        let ordinal = index as u64 + own["spec"]["ordinals"]["start"].as_u64().unwrap_or(0);
        let name = if self.kind == Kind::Pod {
            owner.into()
        } else {
            format!("{}-{ordinal}", owner.trim_end_matches('-'))
        };
        let namespace =
            own["metadata"]["namespace"].as_str().filter(|it| !it.is_empty()).unwrap_or(default_namespace);
        let labels = &template["metadata"]["labels"];
        let annotations = &template["metadata"]["annotations"];
        let metadata =
            json!({"name": name, "namespace": namespace, "labels": labels, "annotations": annotations});
        let mut pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});

        let added: &[(&str, &str)] = match self.kind {
            Kind::Pod | Kind::ReplicaSet => &[],
            Kind::Deployment => &[("pod-template-hash", "simulated")],
            Kind::StatefulSet => &[
                ("statefulset.kubernetes.io/pod-name", &name),
                ("apps.kubernetes.io/pod-index", &ordinal.to_string()),
            ],
            Kind::Job => &[("job-name", owner), ("batch.kubernetes.io/job-name", owner)],
        };
        for &(key, value) in added {
            pod["metadata"]["labels"][key] = value.into();
        }
        if matches!(self.kind, Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet) {
            let written = own["kind"].as_str().unwrap_or_default();
            let kind = if self.kind == Kind::Deployment { "ReplicaSet" } else { written };
            let uid = format!("{written}/{namespace}/{owner}");
            pod["metadata"]["ownerReferences"] =
                json!([{"kind": kind, "name": owner, "uid": uid, "controller": true}]);
        }
        let mut volumes = Vec::from_iter(list(&pod["spec"]["volumes"]).cloned());
        for volume in self.claim_templates().filter_map(|claim| claim["metadata"]["name"].as_str()) {
            volumes.retain(|other| other["name"] != volume);
            volumes.push(
                json!({"name": volume, "persistentVolumeClaim": {"claimName": format!("{volume}-{name}")}}),
            );
        }
        pod["spec"]["volumes"] = volumes.into();
        without_nulls(&mut pod);
        pod
    }

    /// The claims that controllers would make for one of the workload's pods.
    pub(super) fn claims(&self, pod: &Value) -> Vec<Value> {
        let metadata = &pod["metadata"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let claim = |name: String, spec: &Value| {
            let owners = json!([{"kind": "Pod", "uid": metadata["uid"]}]);
            let metadata =
                json!({"name": name, "namespace": metadata["namespace"], "ownerReferences": owners});
            let mut claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec});
            without_nulls(&mut claim);
            claim
        };
        let name = text(&metadata["name"]);
        let lasting = self
            .claim_templates()
            .map(|it| claim(format!("{}-{name}", text(&it["metadata"]["name"])), &it["spec"]));
        let ephemeral = list(&pod["spec"]["volumes"]).filter_map(|volume| {
            Some(claim(
                format!("{name}-{}", text(&volume["name"])),
                volume.pointer("/ephemeral/volumeClaimTemplate/spec")?,
            ))
        });
        lasting.chain(ephemeral).collect()
    }

    fn claim_templates(&self) -> impl Iterator<Item = &Value> {
        list(match self.kind {
            Kind::StatefulSet => &self.object.value["spec"]["volumeClaimTemplates"],
            _ => &Value::Null,
        })
    }
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// To Kubernetes, a field with no value is an absent one.
pub(super) fn without_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                without_nulls(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                without_nulls(item);
            }
        }
        _ => {}
    }
}

pub(super) fn check_pod(object: &Object, notes: &mut Vec<String>) -> Result<()> {
    check::<Pod>(object, notes)
}

/// Refuses a field of the wrong type. An unknown one may be from a newer Kubernetes, so it gets a note.
fn check<T: DeserializeOwned + Serialize>(object: &Object, notes: &mut Vec<String>) -> Result<()> {
    let mut value = object.value.clone();
    without_nulls(&mut value);
    let typed: T = serde_path_to_error::deserialize(&value).map_err(|error| {
        let steps = error.path().iter().filter_map(|segment| match segment {
            Segment::Seq { index } => Some(format!("/{index}")),
            Segment::Map { key } => Some(step(key)),
            Segment::Enum { .. } | Segment::Unknown => None,
        });
        object.error_at(&String::from_iter(steps), &error.inner().to_string())
    })?;
    unknown_fields(&value, &serde_json::to_value(typed)?, "", &mut |at| {
        let (file, place) = (object.file(), object.place(at));
        notes.push(format!("{file}: {place} is not a field of Kubernetes 1.33; check its spelling"));
    });
    Ok(())
}

fn unknown_fields(given: &Value, known: &Value, at: &str, found: &mut impl FnMut(&str)) {
    for (key, field) in given.as_object().into_iter().flatten() {
        match known.get(key) {
            Some(known) => unknown_fields(field, known, &(at.to_owned() + &step(key)), found),
            None => found(&(at.to_owned() + &step(key))),
        }
    }
    for (index, (given, known)) in list(given).zip(list(known)).enumerate() {
        unknown_fields(given, known, &format!("{at}/{index}"), found);
    }
}
