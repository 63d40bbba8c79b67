//! The rules of the source's structure that the compiler does not check.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The source of each top-level module of a library, with its submodules and without tests and comments.
struct Library(BTreeMap<String, String>);

impl Library {
    fn read(dir: &Path) -> Self {
        fn append(path: &Path, text: &mut String) {
            if path.file_stem().is_some_and(|name| name == "tests") {
                return;
            }
            for entry in entries(path) {
                append(&entry, text);
            }
            if path.extension().is_some_and(|it| it == "rs") {
                let source = fs::read_to_string(path).unwrap();
                let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
                text.extend(code.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")));
            }
        }
        let mut modules = BTreeMap::<_, String>::new();
        for path in entries(&dir.join("src")) {
            append(&path, modules.entry(path.file_stem().unwrap().to_str().unwrap().to_owned()).or_default());
        }
        Self(modules)
    }

    /// The module that `crate::NAME` is, or that `lib.rs` takes it from.
    fn module_of(&self, name: &str) -> Option<&str> {
        let has_name =
            |items: &str| items.split(|it: char| !it.is_alphanumeric() && it != '_').any(|it| it == name);
        let uses =
            self.0["lib"].split("use ").skip(1).filter_map(|rest| rest.split(';').next()?.split_once("::"));
        let sources = uses.filter(|(_, items)| has_name(items)).map(|(module, _)| module);
        [name].into_iter().chain(sources).find_map(|it| self.0.get_key_value(it)).map(|(module, _)| &**module)
    }

    /// The other modules that the `crate::` paths of `module` lead to.
    fn imports(&self, module: &str) -> BTreeSet<&str> {
        let mut imports = BTreeSet::new();
        for rest in self.0[module].split("crate::").skip(1) {
            let mut depth = 0;
            let mut starts_path = true;
            for token in rest.split_inclusive(['{', '}', ',', ':', ';']) {
                let (name, end) = token.trim_start().split_at(token.trim_start().len() - 1);
                if starts_path && !name.is_empty() {
                    imports.extend(self.module_of(name.trim_end()));
                }
                depth += i32::from(end == "{") - i32::from(end == "}");
                starts_path = depth == 1 && (end == "{" || end == ",");
                if depth <= 0 {
                    break;
                }
            }
        }
        imports.remove(module);
        // A public module re-exports its old names from there.
        imports.remove("deprecated");
        imports
    }

    /// `root`, and the modules that it imports directly or not.
    fn reachable<'a>(&'a self, root: &'a str) -> BTreeSet<&'a str> {
        let (mut found, mut unread) = (BTreeSet::new(), vec![root]);
        while let Some(name) = unread.pop() {
            if found.insert(name) {
                unread.extend(self.imports(name));
            }
        }
        found
    }
}

/// Empty for a file.
fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let root = Path::new(ROOT);
    assert_eq!(
        Library::read(&root.join("services/cache")).imports("actor"),
        ["api", "input", "metrics", "state"].into()
    );
    let model = Library::read(&root.join("services/lib/model"));
    assert_eq!(
        model.imports("transaction"),
        ["cluster", "devices"].into(),
        "a name from lib.rs is traced to its module"
    );

    let dirs = [entries(root), entries(&root.join("services")), entries(&root.join("services/lib"))];
    for dir in dirs.concat().into_iter().filter(|dir| dir.join("src/lib.rs").exists()) {
        let library = Library::read(&dir);
        for name in library.0.keys() {
            for other in library.imports(name) {
                let is_circle = library.reachable(other).contains(&**name);
                assert!(!is_circle, "in {}, {name} and {other} import each other", dir.display());
            }
        }
    }
}

#[test]
fn the_state_of_the_cache_reads_no_clock_and_starts_no_task() {
    let cache = Library::read(&Path::new(ROOT).join("services/cache"));
    let state = cache.reachable("state");
    assert!(state.contains("queue") && state.contains("objects"), "{state:?}");
    for name in state {
        for call in ["::now", ".elapsed()", "spawn(", "sleep("] {
            assert!(!cache.0[name].contains(call), "{name} has {call}");
        }
    }
}
