//! The KubeletConfiguration, in a file or in the answer of `/configz`.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, UserMessageFormatter};
use ullage_model::{Quantity, id_list};
use ullage_proto::informer::{KubeletConfig, ReservedMemory};

pub(super) fn from_configz(body: &[u8]) -> Result<KubeletConfig, String> {
    let configz: Value =
        serde_json::from_slice(body).map_err(|error| format!("the response is not JSON: {error}"))?;
    read(
        configz
            .get("kubeletconfig")
            .filter(|settings| settings.is_object())
            .ok_or("the response has no kubeletconfig")?,
    )
}

/// Reads YAML or JSON. As for the kubelet, only the first document counts.
pub(super) fn from_file(bytes: &[u8]) -> Result<KubeletConfig, String> {
    let text = str::from_utf8(bytes).map_err(|_| "the file is not UTF-8 text")?;
    // The kubelet warns of a repeated key, and takes the last.
    let options =
        serde_saphyr::options! { with_snippet: false, duplicate_keys: DuplicateKeyPolicy::LastWins };
    let first = serde_saphyr::read_with_options::<_, Value>(&mut text.as_bytes(), options).next().transpose();
    let first = first.map_err(|error| error.render_with_formatter(&UserMessageFormatter))?;
    // A kubeconfig, given by mistake, would pass for a kubelet with default settings.
    let settings = first.filter(|first| first["kind"] == "KubeletConfiguration");
    read(&settings.ok_or("the file's kind is not KubeletConfiguration")?)
}

fn read(settings: &Value) -> Result<KubeletConfig, String> {
    let given = |key: &str| text(key, &settings[key]);
    // The first of the known values is the default.
    let choice = |key: &str, known: &[&str]| match given(key)? {
        text if text.is_empty() => Ok(known[0].to_owned()),
        text if known.contains(&text.as_str()) => Ok(text),
        text => Err(format!("{key} is {text:?}, and must be one of {known:?}")),
    };
    let cpus = given("reservedSystemCPUs")?;
    let reserved_cpus =
        id_list(&cpus).ok_or_else(|| format!("reservedSystemCPUs {cpus:?} is not a list such as 0-1,4"))?;
    let reservation = |zone: &Value| {
        let numa_node = zone.get("numaNode").map_or(Some(0), |id| id.as_u64()?.try_into().ok());
        let numa_node = numa_node.ok_or("reservedMemory has a numaNode that is not an id")?;
        Ok::<_, String>(ReservedMemory {
            numa_node,
            limits: amounts("reservedMemory.limits", &zone["limits"])?,
        })
    };
    Ok(KubeletConfig {
        cpu_manager_policy: choice("cpuManagerPolicy", &["none", "static"])?,
        cpu_manager_policy_options: texts("cpuManagerPolicyOptions", &settings["cpuManagerPolicyOptions"])?,
        memory_manager_policy: choice("memoryManagerPolicy", &["None", "Static"])?,
        topology_manager_policy: choice(
            "topologyManagerPolicy",
            &["none", "best-effort", "restricted", "single-numa-node"],
        )?,
        topology_manager_scope: choice("topologyManagerScope", &["container", "pod"])?,
        reserved_cpus: reserved_cpus.into_iter().collect(),
        kube_reserved: amounts("kubeReserved", &settings["kubeReserved"])?,
        system_reserved: amounts("systemReserved", &settings["systemReserved"])?,
        reserved_memory: settings["reservedMemory"]
            .as_array()
            .into_iter()
            .flatten()
            .map(reservation)
            .collect::<Result<_, _>>()?,
        cgroup_driver: choice("cgroupDriver", &["", "cgroupfs", "systemd"])?,
        cgroup_root: given("cgroupRoot")?,
        ..KubeletConfig::default()
    })
}

/// Reads any scalar as a string, because YAML parses `cpu: 1` as a number.
fn text(field: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        Value::Array(_) | Value::Object(_) => Err(format!("{field} is not a single value")),
    }
}

fn texts(field: &str, map: &Value) -> Result<BTreeMap<String, String>, String> {
    if !map.is_null() && !map.is_object() {
        return Err(format!("{field} is not a map"));
    }
    let entries = map.as_object().into_iter().flatten();
    entries.map(|(key, value)| Ok((key.clone(), text(&format!("{field}.{key}"), value)?))).collect()
}

fn amounts(field: &str, quantities: &Value) -> Result<BTreeMap<String, i64>, String> {
    let amount = |(resource, text): (String, String)| {
        let amount = text.parse().and_then(|quantity: Quantity| quantity.amount_of(&resource));
        Ok((resource.clone(), amount.map_err(|error| format!("{field}.{resource} {error}"))?))
    };
    texts(field, quantities)?.into_iter().map(amount).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: &str = "kind: KubeletConfiguration\n";

    #[test]
    fn a_file_and_configz_give_the_same_settings() {
        let yaml = "\u{feff}---\r\nkind: KubeletConfiguration\r\ncpuManagerPolicy: static\r\nreservedSystemCPUs: 0-1, 4\r\n\
                    kubeReserved: {cpu: 1, memory: 1Gi}\r\nsystemReserved:\r\ntopologyManagerPolicy: \"\"\r\nmaxPods: 1\r\nmaxPods: 2\r\n\
                    reservedMemory: [{numaNode: 1, limits: {memory: 1Ki}}]\r\n---\r\n- other\r\n";
        let json = r#"{"cpuManagerPolicy": "static", "reservedSystemCPUs": "0-1,4", "kubeReserved": {"cpu": "1000m", "memory": "1Gi"},
            "reservedMemory": [{"numaNode": 1, "limits": {"memory": "1024"}}]"#;
        let want = KubeletConfig {
            cpu_manager_policy: "static".into(),
            memory_manager_policy: "None".into(),
            topology_manager_policy: "none".into(),
            topology_manager_scope: "container".into(),
            reserved_cpus: vec![0, 1, 4],
            reserved_memory: vec![ReservedMemory { numa_node: 1, limits: [("memory".into(), 1024)].into() }],
            kube_reserved: [("cpu".into(), 1000), ("memory".into(), 1 << 30)].into(),
            ..KubeletConfig::default()
        };
        assert_eq!(from_file(yaml.as_bytes()).as_ref(), Ok(&want));
        assert_eq!(
            from_file(format!(r#"{json}, "kind": "KubeletConfiguration"}}"#).as_bytes()).as_ref(),
            Ok(&want)
        );
        assert_eq!(from_configz(format!(r#"{{"kubeletconfig": {json}}}}}"#).as_bytes()), Ok(want));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            (String::new(), "the file's kind is not"),
            ("kind: Config\nclusters: []\n".into(), "the file's kind is not"),
            (format!("{KIND}reservedSystemCPUs: all\n"), "reservedSystemCPUs \"all\""),
            (format!("{KIND}kubeReserved: {{memory: 1GB}}\n"), "kubeReserved.memory is not a quantity"),
            (format!("{KIND}cpuManagerPolicy: [static]\n"), "cpuManagerPolicy is not a single value"),
            (format!("{KIND}cpuManagerPolicy: Static\n"), "must be one of [\"none\", \"static\"]"),
            (format!("{KIND}a: b: c\n"), "line 2"),
        ] {
            let error = from_file(text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(from_configz(b"{}").unwrap_err().contains("kubeletconfig"));
    }
}
