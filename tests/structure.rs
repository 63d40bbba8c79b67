//! The rules of the crate's structure that the compiler does not check.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The source of each top-level module with its submodules, without tests and comments.
fn modules() -> BTreeMap<String, String> {
    fn read(path: &Path, text: &mut String) {
        if path.file_stem().is_some_and(|name| name == "tests") {
            return;
        }
        if path.is_dir() {
            return fs::read_dir(path).unwrap().for_each(|entry| read(&entry.unwrap().path(), text));
        }
        let source = fs::read_to_string(path).unwrap();
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        text.extend(code.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")));
    }
    let mut modules = BTreeMap::<_, String>::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        read(&path, modules.entry(path.file_stem().unwrap().to_str().unwrap().to_owned()).or_default());
    }
    modules
}

/// The top-level modules that the `crate::` paths in `code` name.
fn imports<'a>(code: &'a str, modules: &BTreeMap<String, String>) -> BTreeSet<&'a str> {
    let mut names = BTreeSet::new();
    for rest in code.split("crate::").skip(1) {
        let mut depth = 0;
        let mut starts_path = true;
        for token in rest.split_inclusive(['{', '}', ',', ':', ';']) {
            let (name, end) = token.trim_start().split_at(token.trim_start().len() - 1);
            if starts_path && modules.contains_key(name) {
                names.insert(name);
            }
            depth += i32::from(end == "{") - i32::from(end == "}");
            starts_path = depth == 1 && (end == "{" || end == ",");
            if depth <= 0 {
                break;
            }
        }
    }
    names
}

/// `root`, and the modules that it imports directly or not.
fn reachable<'a>(root: &'a str, modules: &'a BTreeMap<String, String>) -> BTreeSet<&'a str> {
    let (mut found, mut unread) = (BTreeSet::new(), vec![root]);
    while let Some(name) = unread.pop() {
        if found.insert(name) {
            unread.extend(imports(&modules[name], modules));
        }
    }
    found
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let modules = modules();
    assert_eq!(imports(&modules["actor"], &modules), ["api", "input", "state"].into());
    for (name, code) in &modules {
        for other in imports(code, &modules).into_iter().filter(|other| other != name) {
            assert!(!reachable(other, &modules).contains(&**name), "{name} and {other} import each other");
        }
    }
}

#[test]
fn the_state_reads_no_clock_and_starts_no_task() {
    let modules = modules();
    let state = reachable("state", &modules);
    assert!(state.contains("queue") && state.contains("objects"), "{state:?}");
    for name in state {
        for call in ["::now", ".elapsed()", "spawn(", "sleep("] {
            assert!(!modules[name].contains(call), "{name} has {call}");
        }
    }
}
