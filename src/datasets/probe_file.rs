//! Reads a probe set from nested JSON, JSON Lines or a table.

use serde_json::Value;

use super::{
    is_json, json_records,
    probe_groups::{Entry, assemble},
    probes::ProbeSet,
    table::{self, Column},
    text::field,
    typed,
};
use crate::domain::{Code, Result, ensure, fail};

const COLUMNS: [Column; 5] = [
    Column { headings: &["group", "groupname", "topic"], required: true },
    Column { headings: &["role", "kind", "type"], required: true },
    Column { headings: &["text", "prompt", "sentence"], required: true },
    Column { headings: &["split", "subset"], required: false },
    Column { headings: &["difficulty", "easyorhard", "easyhard", "hardness", "level"], required: false },
];

pub fn parse(text: &str) -> Result<ProbeSet> {
    ensure!(!text.trim().is_empty(), BadDataset, "the file is empty");
    if !is_json(text) {
        let rows = table::read(text, &COLUMNS)?.into_iter();
        return assemble(rows.map(|row| Entry::new(format!("row {}", row.line), row.cells)).collect::<Result<_>>()?);
    }
    let mut entries = Vec::new();
    json_records(text, "groups")?.into_iter().try_for_each(|(place, item)| read_item(&item, place, &mut entries))?;
    assemble(entries)
}

fn cell(value: Option<&Value>, place: &str) -> Result<String> {
    match value {
        None | Some(Value::Null) => Ok(String::new()),
        Some(Value::String(text)) => Ok(typed(text)),
        Some(Value::Number(number)) => Ok(number.to_string()),
        Some(_) => fail!(BadDataset, "{place} should be text"),
    }
}

/// One prompt with the table's columns as its keys, or else a whole group.
fn read_item(item: &Value, place: String, entries: &mut Vec<Entry>) -> Result<()> {
    ensure!(item.is_object(), BadDataset, "{place} should be an object");
    if ["anchor", "discovery", "preserving"].iter().any(|name| field(item, name).is_some()) {
        return read_group(item, &place, entries);
    }
    let mut cells: [String; 5] = Default::default();
    for (target, column) in cells.iter_mut().zip(&COLUMNS) {
        *target = cell(
            column.headings.iter().find_map(|name| field(item, name)),
            &format!("{place}: {}", column.headings[0]),
        )?;
    }
    entries.push(Entry::new(place, cells)?);
    Ok(())
}

fn read_group(group: &Value, place: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let name = cell(field(group, "name").or(field(group, "group")), &format!("{place}: name"))?;
    ensure!(!name.is_empty(), BadDataset, "{place}: the group has no name");
    let mut add =
        |place: String, role: &str, text: Option<&Value>, split: &str, difficulty: Option<&Value>| -> Result<()> {
            let about = format!("group {name:?}, {place}");
            let cells = [name.clone(), role.into(), cell(text, &about)?, split.into(), cell(difficulty, &about)?];
            entries.push(Entry::new(place, cells)?);
            Ok(())
        };
    if let Some(anchor) = field(group, "anchor") {
        add("anchor".into(), "anchor", Some(anchor), "", None)?;
    }
    for (split, lists) in
        [("discovery", field(group, "discovery")), ("validation", field(group, "validation")), ("", Some(group))]
    {
        let Some(lists) = lists else { continue };
        let list = |role: &str| match field(lists, role) {
            None => Ok(&[][..]),
            Some(value) => value
                .as_array()
                .map(Vec::as_slice)
                .ok_or_else(|| Code::BadDataset.because(format!("group {name:?}: {split} {role} should be a list"))),
        };
        let (marks, changing) = (list("difficulty")?, list("changing")?.len());
        ensure!(
            marks.is_empty() || marks.len() == changing,
            BadDataset,
            "group {name:?}: {split} has {changing} changing prompts but {} difficulties",
            marks.len()
        );
        for role in ["preserving", "changing"] {
            for (index, text) in list(role)?.iter().enumerate() {
                let place = format!("{split} {role} row {}", index + 1).trim_start().to_owned();
                add(place, role, Some(text), split, marks.get(index).filter(|_| role == "changing"))?;
            }
        }
    }
    Ok(())
}
