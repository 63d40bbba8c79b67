//! The KubeletConfiguration, in a file or in the answer of `/configz`.

use std::collections::BTreeMap;

use serde::Deserialize;
use ullage_model::Quantity;
use ullage_proto::informer::KubeletConfig;

use crate::host::id_list;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    kind: Option<String>,
    cpu_manager_policy: Option<String>,
    cpu_manager_policy_options: Option<BTreeMap<String, String>>,
    memory_manager_policy: Option<String>,
    topology_manager_policy: Option<String>,
    topology_manager_scope: Option<String>,
    #[serde(rename = "reservedSystemCPUs")]
    reserved_system_cpus: Option<String>,
    kube_reserved: Option<BTreeMap<String, String>>,
    system_reserved: Option<BTreeMap<String, String>>,
    cgroup_driver: Option<String>,
    cgroup_root: Option<String>,
}

pub(super) fn from_configz(body: &[u8]) -> Result<KubeletConfig, String> {
    #[derive(Deserialize)]
    struct Configz {
        kubeletconfig: Settings,
    }
    let configz: Configz = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    configz.kubeletconfig.with_defaults()
}

/// YAML or JSON. As for the kubelet, only the first document counts.
pub(super) fn from_file(bytes: &[u8]) -> Result<KubeletConfig, String> {
    let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8 text")?;
    let options = serde_saphyr::options! { with_snippet: false };
    let documents: Vec<Settings> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| error.to_string())?;
    // A kubeconfig, given by mistake, would pass for a kubelet with default settings.
    let settings =
        documents.into_iter().next().filter(|first| first.kind.as_deref() == Some("KubeletConfiguration"));
    settings.ok_or("its kind is not KubeletConfiguration")?.with_defaults()
}

impl Settings {
    fn with_defaults(self) -> Result<KubeletConfig, String> {
        let or = |given: Option<String>, default: &str| {
            given.filter(|text| !text.is_empty()).unwrap_or(default.into())
        };
        let cpus = self.reserved_system_cpus.unwrap_or_default();
        let reserved_cpus = id_list(&cpus)
            .ok_or_else(|| format!("reservedSystemCPUs {cpus:?} is not a list such as 0-1,4"))?;
        Ok(KubeletConfig {
            cpu_manager_policy: or(self.cpu_manager_policy, "none"),
            cpu_manager_policy_options: self.cpu_manager_policy_options.unwrap_or_default(),
            memory_manager_policy: or(self.memory_manager_policy, "None"),
            topology_manager_policy: or(self.topology_manager_policy, "none"),
            topology_manager_scope: or(self.topology_manager_scope, "container"),
            reserved_cpus: reserved_cpus.into_iter().collect(),
            kube_reserved: amounts("kubeReserved", self.kube_reserved)?,
            system_reserved: amounts("systemReserved", self.system_reserved)?,
            cgroup_driver: self.cgroup_driver.unwrap_or_default(),
            cgroup_root: self.cgroup_root.unwrap_or_default(),
            ..KubeletConfig::default()
        })
    }
}

fn amounts(
    field: &str,
    quantities: Option<BTreeMap<String, String>>,
) -> Result<BTreeMap<String, i64>, String> {
    let amount = |(resource, text): (String, String)| match text
        .parse()
        .and_then(|q: Quantity| q.amount_of(&resource))
    {
        Ok(amount) => Ok((resource, amount)),
        Err(error) => Err(format!("{field}.{resource} {error}")),
    };
    quantities.into_iter().flatten().map(amount).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: &str = "kind: KubeletConfiguration\n";

    #[test]
    fn a_file_and_configz_give_the_same_settings() {
        let yaml = "\u{feff}---\r\nkind: KubeletConfiguration\r\ncpuManagerPolicy: static\r\nreservedSystemCPUs: 0-1, 4\r\n\
                    kubeReserved: {cpu: 1, memory: 1Gi}\r\nsystemReserved:\r\ntopologyManagerPolicy: \"\"\r\nlogging: {verbosity: 0}\r\n";
        let json = r#"{"cpuManagerPolicy": "static", "reservedSystemCPUs": "0-1,4", "kubeReserved": {"cpu": "1000m", "memory": "1Gi"}"#;
        let want = KubeletConfig {
            cpu_manager_policy: "static".into(),
            memory_manager_policy: "None".into(),
            topology_manager_policy: "none".into(),
            topology_manager_scope: "container".into(),
            reserved_cpus: vec![0, 1, 4],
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
            (String::new(), "its kind is not"),
            ("kind: Config\nclusters: []\n".into(), "its kind is not"),
            (format!("{KIND}reservedSystemCPUs: all\n"), "reservedSystemCPUs \"all\""),
            (format!("{KIND}kubeReserved: {{memory: 1GB}}\n"), "kubeReserved.memory is not a quantity"),
            (format!("{KIND}cpuManagerPolicy: [static]\n"), "line 2"),
        ] {
            let error = from_file(text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(from_configz(b"{}").unwrap_err().contains("kubeletconfig"));
    }
}
