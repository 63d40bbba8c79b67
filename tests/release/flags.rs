//! Commands, flags, variables and defaults, as `-h` prints them.

use super::*;

fn commands(help: &str) -> Facts {
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").map(Into::into).collect()
}

/// The flags and arguments that cannot be left out.
fn required(help: &str) -> BTreeSet<&str> {
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap_or_default();
    let words = Vec::from_iter(usage.split(' '));
    let is_required = |pair: &&[&str]| pair[1].starts_with(['-', '<']) && !pair[0].starts_with('-');
    words.windows(2).filter(is_required).map(|pair| pair[1]).collect()
}

/// One line for each flag and argument. Long ones have their descriptions on lines of their own.
fn entries(help: &str) -> Vec<String> {
    let mut entries: Vec<String> = Vec::new();
    for line in help.lines().filter(|line| line.starts_with("  ")) {
        match entries.last_mut() {
            Some(entry) if line.starts_with("        ") => *entry += line,
            _ => entries.push(line.trim().into()),
        }
    }
    entries.retain(|entry| entry.starts_with(['-', '<', '[']));
    entries
}

fn facts(help: &str) -> Result<Facts> {
    let mut facts = Facts::from_iter(commands(help).iter().map(|name| format!("{name} is a command")));
    for entry in entries(help) {
        let (head, text) = entry.split_once("  ").unwrap_or((&entry, ""));
        let flag = head.split(' ').find(|word| word.starts_with("--")).unwrap_or("the argument");
        let mut note = |fact: &str| facts.insert(format!("{flag} {fact}"));
        note(if head.contains(['<', '[']) { "takes a value" } else { "takes no value" });
        if head.ends_with("...") {
            note("takes several values");
        }
        if let Some((short, _)) = head.split_once(", --") {
            note(&format!("is also {short}"));
        }
        let bracket = |text: &str, name: &str| {
            Some(text.split_once(&format!("[{name}: "))?.1.split_once(']')?.0.to_owned())
        };
        if let Some(variable) = bracket(text, "env") {
            note(&format!("has the variable {}", variable.trim_end_matches('=')));
        }
        // A default before the variable is prose, which may be reworded.
        if let Some(default) = text.split_once("[env: ").and_then(|(_, rest)| bracket(rest, "default")) {
            note(&format!("has the default {default}"));
        }
        for value in bracket(text, "possible values").iter().flat_map(|values| values.split(", ")) {
            note(&format!("may be {value}"));
        }
    }
    Ok(facts)
}

#[test]
fn every_command_keeps_its_flags_variables_and_defaults() -> Result<()> {
    let top = run(ULLAGE, &["-h"])?;
    record("help/ullage.txt", &top)?;
    for command in commands(&top) {
        record(&format!("help/{command}.txt"), &run(ULLAGE, &[&command, "-h"])?)?;
    }
    for release in RELEASES {
        for command in ["ullage".into()].into_iter().chain(commands(&release.read("help/ullage.txt")?)) {
            let file = format!("help/{command}.txt");
            let (then, now) = (release.read(&file)?, recorded(&file)?);
            release.holds(&file, &now, facts)?;
            assert!(required(&now).is_subset(&required(&then)), "{command} requires {:?}", required(&now));
        }
    }
    Ok(())
}
