use super::*;
use crate::devices::Scalar::{self, Bool, Int, Version};
use crate::devices::{Attribute, Capacity};

fn gpu() -> Device {
    let attribute =
        |name: &str, values: Vec<Scalar>| Attribute { name: name.into(), is_list: values.len() > 1, values };
    Device {
        id: "gpu.x/n/g0".into(),
        attributes: vec![
            attribute("index", vec![Int(0)]),
            attribute("model", vec![Scalar::String("NVIDIA A100".into())]),
            attribute("version", vec![Version("1.2.3+build".into())]),
            attribute("other.x/rdma", vec![Bool(true)]),
            attribute("numa", vec![Int(1), Int(2)]),
        ],
        capacities: vec![Capacity { name: "memory".into(), value: (80 << 30) * 1000, ..Capacity::default() }],
        ..Device::default()
    }
}

/// `A` stands for the driver's attributes, and `MEMORY` for that capacity.
fn evaluate(text: &str) -> Result<bool, Name> {
    let text = text
        .replace("A.", "device.attributes['gpu.x'].")
        .replace("MEMORY", "device.capacity['gpu.x'].memory");
    DeviceSelector::new(&text).matches(&gpu())
}

#[test]
fn expressions_mean_what_they_do_in_kubernetes() {
    for text in [
        "device.driver == 'gpu.x' && !device.allowMultipleAllocations",
        "device.attributes['other.x'].rdma && 'other.x' in device.attributes",
        "!has(device.attributes['none'].y) && device.attributes['none'].size() == 0",
        "!('none' in device.attributes)",
        "device.attributes['none'].?y.orValue(3) == 3",
        "A.absent == 1 || true",
        "!(A.absent == 1 && false)",
        "A.index != '0' && A.index < 0.5 && A.index in [0, 1]",
        "MEMORY == quantity('81920Mi') && MEMORY.compareTo(quantity('80G')) == 1",
        "MEMORY.isGreaterThan(quantity('79Gi')) && MEMORY.sub(1).isLessThan(MEMORY)",
        "quantity('500m').add(quantity('0.5')).asInteger() == 1 && !quantity('1.5').isInteger()",
        "sign(quantity('-1')) == -1 && quantity('1.5').asApproximateFloat() == 1.5 && !isQuantity('junk')",
        "A.version == semver('1.2.3') && A.version.isGreaterThan(semver('1.2.3-rc.1'))",
        "[A.version.major(), A.version.minor(), A.version.patch()] == [1, 2, 3]",
        "semver('v01.2', true) == semver('1.2.0') && !isSemver('v1.2') && isSemver('v1', true)",
        "A.model.lowerAscii().matches('^nvidia a[0-9]+$') && A.model.startsWith('NV') && A.model.contains(' ')",
        "A.model.find('[0-9]+') == '100' && A.model.findAll('[AI]', 2) == ['I', 'I']",
        r"A.model.matches(r'^\w{6}\s\w{1,64}$')",
        "cel.bind(it, device.attributes['gpu.x'], it.index == 0 && it.exists(key, value, key == 'model'))",
        "A.numa.sum() == 3 && A.numa.min() == 1 && A.numa.max() == 2 && A.numa.isSorted()",
        "A.numa.indexOf(2) == 1 && A.numa.includes(2) && A.index.includes(0) && sets.contains(A.numa, [1])",
        "cidr('10.0.0.0/8').containsIP(ip('10.1.2.3'))",
    ] {
        assert_eq!(evaluate(text), Ok(true), "{text}");
        assert_eq!(evaluate(&format!("!({text})")), Ok(false), "{text}");
    }
}

#[test]
fn an_error_is_neither_a_match_nor_a_mismatch() {
    for (text, part) in [
        ("A.absent == 1", "absent"),
        ("A.index < 'a'", "overload"),
        ("A.index", "its result is int, and not bool"),
        ("MEMORY == quantity('junk')", "junk"),
        ("semver('1.2') == A.version", "semver"),
        ("A.model.matches('(')", "matches"),
        ("A.model.matches('((a{100}){100}){100}')", "size limit"),
        ("1 +", "yntax"),
    ] {
        let error = evaluate(text).expect_err(text);
        assert!(error.contains(part), "{text}: {error}");
    }
}

/// A test's thread has a stack of 2 MiB, as a worker of the runtime does.
#[test]
fn what_is_too_deep_long_or_costly_is_refused() {
    let nested =
        |open: &str, close: &str, depth| format!("{}true{}", open.repeat(depth), close.repeat(depth));
    assert_eq!(evaluate(&nested("(true ? ", " : false)", MAX_DEPTH / 2 - 1)), Ok(true));
    assert_eq!(evaluate(&nested("dyn(", ")", MAX_DEPTH - 1)), Ok(true));
    assert_eq!(evaluate(&nested("[0].all(x, ", ")", MAX_DEPTH / 2 - 2)), Ok(true));
    let loops = "lists.range(200).all(a, lists.range(200).all(b, lists.range(200).all(c, a + b + c >= 0)))";
    for (text, part) in [
        (nested("(", ")", 200), "nested more than 48 deep"),
        (nested("dyn(", ")", MAX_DEPTH), "nested more than 48 deep"),
        (nested("[", "]", 5000), "nested more than 48 deep"),
        (format!("{}0 == 0", "0+".repeat(5000)), "nested more than 48 deep"),
        (format!("device{}", ".a".repeat(5000)), "nested more than 48 deep"),
        (format!("'{}' == ''", "a".repeat(MAX_BYTES)), "longer than 10240 bytes"),
        (loops.into(), "too costly"),
        (format!("[{}][0]", "'a'.matches('b') || true,".repeat(33)), "more than 32 regular expressions"),
        (format!("{loops} || true"), "too costly"),
        ("lists.range(1000000000).size() > 0".into(), "range"),
    ] {
        let error = evaluate(&text).expect_err(&text);
        assert!(error.contains(part), "{:.40}: {error}", text);
    }
}

#[test]
fn an_expression_is_evaluated_once_for_each_device() {
    let (mut gpu, selector) = (gpu(), || DeviceSelector::new("device.driver == 'gpu.x'"));
    let first = selector();
    assert_eq!(first.matches(&gpu), Ok(true));
    gpu.id = "other/n/g0".into();
    assert_eq!(selector().matches(&gpu), Ok(true), "an equal expression has the kept result");
    assert_eq!(first.matches(&gpu.clone()), Ok(false));
}
