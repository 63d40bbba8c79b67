use super::*;

fn merged(spec: Value) -> Value {
    Settings::read(spec).unwrap().merged().json
}

fn values<const N: usize>(object: &Value, keys: [&str; N]) -> Value {
    keys.iter().map(|&key| object[key].clone()).collect()
}

#[test]
fn thresholds_go_over_the_defaults() {
    for (written, enable, suppress, evict) in [
        (json!(null), false, 65, 70),
        (json!({"enable": true, "cpuSuppressThresholdPercent": 80}), true, 80, 70),
        (
            json!({"enable": true, "cpuSuppressThresholdPercent": 80, "memoryEvictThresholdPercent": 75}),
            true,
            80,
            75,
        ),
        (json!({"cpuSuppressThresholdPercent": 0, "cpuSuppressPolicy": ""}), false, 0, 70),
    ] {
        let want = json!({
            "enable": enable,
            "cpuSuppressThresholdPercent": suppress,
            "memoryEvictThresholdPercent": evict,
            "cpuSuppressPolicy": "cpuset",
            "cpuEvictPolicy": "evictByRealLimit",
        });
        assert_eq!(
            merged(json!({"resourceUsedThresholdWithBE": written}))["resourceUsedThresholdWithBE"],
            want
        );
    }
}

#[test]
fn every_block_goes_over_its_own_defaults() {
    let on = json!({"enable": true});
    let spec = merged(json!({
        "resourceUsedThresholdWithBE": {"cpuSuppressThresholdPercent": 80},
        "resourceQOSStrategy": {
            "beClass": {"cpuQOS": on, "memoryQOS": on, "resctrlQOS": {"enable": true, "catRangeEndPercent": 50}},
        },
        "systemStrategy": {"watermarkScaleFactor": 200},
    }));
    let thresholds = ["enable", "cpuSuppressThresholdPercent", "memoryEvictThresholdPercent"];
    assert_eq!(values(&spec["resourceUsedThresholdWithBE"], thresholds), json!([false, 80, 70]));
    let best_effort = &spec["resourceQOSStrategy"]["beClass"];
    assert_eq!(best_effort["cpuQOS"]["groupIdentity"], -1);
    assert_eq!(best_effort["memoryQOS"]["wmarkMinAdj"], 50);
    let cache = ["catRangeStartPercent", "catRangeEndPercent", "mbaPercent"];
    assert_eq!(values(&best_effort["resctrlQOS"], cache), json!([0, 50, 100]));
    assert_eq!(spec["systemStrategy"]["watermarkScaleFactor"], 200);
    assert_eq!(spec["cpuBurstStrategy"]["cpuBurstPercent"], 1000);
}

#[test]
fn disabled_blocks_become_neutral() {
    let written =
        json!({"lsClass": {"memoryQOS": {"enable": true}}, "beClass": {"cpuQOS": {"groupIdentity": 1}}});
    let classes = &merged(json!({"resourceQOSStrategy": written}))["resourceQOSStrategy"];
    for (class, marks) in [("lsClass", [95, 20, -25]), ("lsrClass", [0, 50, 0]), ("beClass", [0, 50, 0])] {
        let keys = ["wmarkRatio", "wmarkScalePermill", "wmarkMinAdj"];
        assert_eq!(values(&classes[class]["memoryQOS"], keys), json!(marks), "{class}");
        assert_eq!(classes[class]["cpuQOS"]["groupIdentity"], 0, "{class}");
        assert_eq!(classes[class]["resctrlQOS"]["catRangeEndPercent"], 100, "{class}");
    }
}

#[test]
fn host_applications_pass_through_and_extensions_do_not() {
    let applications = json!([{"name": "a", "qos": "", "strategy": {}}]);
    let spec = merged(json!({"hostApplications": applications, "extensions": {"x": 1}}));
    assert_eq!((&spec["hostApplications"], spec.get("extensions")), (&applications, None));
}

#[test]
fn an_invalid_spec_is_refused_with_its_cause() {
    for (spec, cause) in [
        (json!({"hostApplications": 3}), "invalid type: integer `3`"),
        (json!({"resourceUsedThresholdWithBE": {"enable": "yes"}}), "expected a boolean"),
        (json!({"hostApplications": vec![json!({}); 257]}), "more than 256"),
        (json!({"cpuBurstStrategy": "auto"}), "spec.cpuBurstStrategy has the wrong type"),
        (
            json!({"resourceQOSStrategy": {"lsClass": {"cpuQOS": {"enable": "true"}}}}),
            ".lsClass.cpuQOS.enable has",
        ),
        (json!({"extensions": "x".repeat(300_000)}), "256 KiB"),
    ] {
        assert!(Settings::read(spec).unwrap_err().contains(cause), "{cause}");
    }
}
