use std::collections::{BTreeMap, VecDeque};

use http::Method;
use kube::core::Status;
use serde_json::{Value, json};
use ullage_k8s::{RequestError, devices::FINALIZER};
use ullage_model::Quantity;

use super::objects::merge;
use crate::claims::Request;

/// The API server and the controller that clears claims. Like them, it checks nothing about devices.
#[derive(Default)]
pub(super) struct Api {
    /// By kind and name.
    pub(super) objects: BTreeMap<(String, String), Value>,
    /// By kind: the versions that the watch has yet to show, each with whether it is a deletion.
    pub(super) events: BTreeMap<String, VecDeque<(Value, bool)>>,
    version: u64,
    /// The method and the last part of the path of each request.
    pub(super) requests: Vec<String>,
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], |all| all)
}

pub(super) fn refusal(code: u16) -> RequestError {
    RequestError::Answered(Status::failure("refused", "").with_code(code).into())
}

impl Api {
    pub(super) fn get(&self, kind: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(kind.into(), name.into()))
    }

    pub(super) fn all(&self, kind: &str) -> Vec<Value> {
        self.objects.values().filter(|it| it["kind"] == kind).cloned().collect()
    }

    pub(super) fn put(&mut self, mut object: Value) -> Value {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(|it| text(it).to_owned());
        self.events.entry(kind.clone()).or_default().push_back((object.clone(), false));
        self.objects.insert((kind, name), object.clone());
        object
    }

    pub(super) fn patch(&mut self, kind: &str, name: &str, patch: &Value) -> Option<Value> {
        let mut object = self.get(kind, name)?.clone();
        merge(&mut object, patch);
        Some(self.put(object))
    }

    pub(super) fn delete(&mut self, kind: &str, name: &str) {
        if let Some(object) = self.objects.remove(&(kind.into(), name.into())) {
            self.events.entry(kind.into()).or_default().push_back((object, true));
        }
    }

    pub(super) fn answer(
        &mut self,
        Request { method, path, body, .. }: &Request,
    ) -> Result<String, RequestError> {
        let parts = Vec::from_iter(path.split('/').skip_while(|it| *it != "ns").skip(1));
        let (kind, name) =
            (if parts[0] == "pods" { "Pod" } else { "ResourceClaim" }, *parts.get(1).unwrap_or(&""));
        self.requests.push(format!("{method} {}", parts[1.min(parts.len() - 1)..].join("/")));
        if method == Method::POST {
            let name = text(&body["metadata"]["name"]);
            let created =
                super::objects::with(body.clone(), json!({"metadata": {"namespace": "ns", "uid": name}}));
            return if self.get(kind, name).is_some() {
                Err(refusal(409))
            } else {
                Ok(self.put(created).to_string())
            };
        }
        let stored = self.get(kind, name).ok_or_else(|| refusal(404))?.clone();
        let version = &body["metadata"]["resourceVersion"];
        match *method {
            Method::PATCH if !version.is_null() && *version != stored["metadata"]["resourceVersion"] => {
                Err(refusal(409))
            }
            Method::PATCH => Ok(self.patch(kind, name, body).unwrap().to_string()),
            Method::DELETE => {
                assert!(list(&stored["metadata"]["finalizers"]).is_empty(), "{name} would stay");
                self.delete(kind, name);
                Ok(String::new())
            }
            _ => Ok(stored.to_string()),
        }
    }

    /// Takes the pods that have gone out of `reservedFor`, and with the last the allocation.
    pub(super) fn clear_claims(&mut self) {
        for claim in self.all("ResourceClaim") {
            let (name, users) = (text(&claim["metadata"]["name"]), list(&claim["status"]["reservedFor"]));
            let exists = |user: &&Value| {
                user["resource"] != "pods" && user["kind"] != "Pod"
                    || self.get("Pod", text(&user["name"])).is_some()
            };
            let left = Vec::from_iter(users.iter().filter(exists));
            if list(&claim["metadata"]["ownerReferences"]).iter().any(|owner| !exists(&owner)) {
                self.delete("ResourceClaim", name);
            } else if left.is_empty() && !users.is_empty() {
                assert_eq!(
                    claim["metadata"]["finalizers"],
                    json!([FINALIZER]),
                    "{name} would never be cleared"
                );
                self.patch("ResourceClaim", name, &json!({"status": null, "metadata": {"finalizers": null}}));
            } else if left.len() < users.len() {
                self.patch("ResourceClaim", name, &json!({"status": {"reservedFor": left}}));
            }
        }
    }

    /// `POOL/DEVICE` of each result of the claim.
    pub(super) fn devices_of(claim: &Value) -> Vec<String> {
        let results = list(&claim["status"]["allocation"]["devices"]["results"]);
        results.iter().map(|it| format!("{}/{}", text(&it["pool"]), text(&it["device"]))).collect()
    }

    pub(super) fn claims_of(&self, pod: &Value) -> Vec<&Value> {
        let extended =
            (pod["status"]["phase"] != "Succeeded").then_some(&pod["status"]["extendedResourceClaimStatus"]);
        let named = list(&pod["spec"]["resourceClaims"]).iter().chain(extended);
        named.filter_map(|it| self.get("ResourceClaim", it["resourceClaimName"].as_str()?)).collect()
    }

    /// No device is given beyond what it has, and every claim of a bound pod is reserved for it.
    #[track_caller]
    pub(super) fn audit(&self) {
        let bytes = |it: &Value| text(it).parse::<Quantity>().map_or(0, Quantity::millis);
        let mut held = BTreeMap::<[&str; 3], Vec<&Value>>::new();
        for claim in self.objects.values().filter(|it| it["kind"] == "ResourceClaim") {
            for result in list(&claim["status"]["allocation"]["devices"]["results"])
                .iter()
                .filter(|it| it["adminAccess"] != true)
            {
                held.entry(["driver", "pool", "device"].map(|it| text(&result[it])))
                    .or_default()
                    .push(result);
            }
        }
        for (id @ [_, pool, name], results) in held.iter().filter(|(_, results)| results.len() > 1) {
            assert!(results.iter().all(|it| it["shareID"].is_string()), "{id:?} is given twice");
            let devices =
                self.get("ResourceSlice", pool).map_or(&[][..], |slice| list(&slice["spec"]["devices"]));
            if let Some(device) = devices.iter().find(|it| it["name"] == *name) {
                let taken = results.iter().map(|it| bytes(&it["consumedCapacity"]["memory"])).sum::<i128>();
                assert!(taken <= bytes(&device["capacity"]["memory"]["value"]), "{id:?} is overcommitted");
            }
        }
        for pod in
            self.objects.values().filter(|it| it["kind"] == "Pod" && it["spec"]["nodeName"].is_string())
        {
            for claim in self.claims_of(pod) {
                let status = &claim["status"];
                let is_reserved =
                    list(&status["reservedFor"]).iter().any(|it| it["uid"] == pod["metadata"]["uid"]);
                let node = &status["allocation"]["nodeSelector"]["nodeSelectorTerms"][0]["matchFields"][0]["values"]
                    [0];
                assert!(
                    is_reserved && (node.is_null() || *node == pod["spec"]["nodeName"]),
                    "{pod} cannot use {claim}"
                );
            }
        }
    }
}
