//! Sorts a probe file's prompts into groups and splits, refusing a set that cannot work.

use std::collections::HashMap;

use itertools::Itertools;

use super::{
    commonest_spelling, keyword,
    probes::{Difficulty, Group, ProbeSet, Variants},
};
use crate::domain::{Digest, Result, ensure, fail};

const MAX_GROUPS: usize = 100;
const MAX_GROUP_PROMPTS: usize = 1000;
const MAX_PROMPTS: usize = 20_000;
const MAX_PROMPT_BYTES: usize = 32_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
enum Role {
    Anchor,
    Preserving,
    Changing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Split {
    Discovery,
    Validation,
}

/// One prompt of a file.
pub struct Entry {
    /// Where it stands, for messages.
    place: String,
    group: String,
    role: Role,
    text: String,
    split: Option<Split>,
    difficulty: Option<Difficulty>,
}

impl Entry {
    pub fn new(place: String, [group, role, text, split, difficulty]: [String; 5]) -> Result<Self> {
        ensure!(!group.is_empty(), BadDataset, "{place}: the group is empty; every row needs its group's name");
        ensure!(
            group.chars().count() <= 100 && !group.contains(char::is_control),
            BadDataset,
            "{place}: a group's name has at most 100 characters, on one line"
        );
        let at = format!("group {group:?}, {place}");
        let role = match keyword(&role).as_str() {
            "anchor" => Role::Anchor,
            "preserving" | "meaningpreserving" | "paraphrase" | "sp" => Role::Preserving,
            "changing" | "meaningchanging" | "sc" => Role::Changing,
            _ => fail!(BadDataset, "{at}: the role {role:?} is not anchor, preserving or changing"),
        };
        ensure!(!text.is_empty(), BadDataset, "{at}: the text is empty");
        ensure!(
            text.len() <= MAX_PROMPT_BYTES,
            TooLarge,
            "{at}: the text is over the limit of {MAX_PROMPT_BYTES} bytes"
        );
        let split = match keyword(&split).as_str() {
            _ if role == Role::Anchor => None,
            "" | "na" | "none" | "null" => None,
            "discovery" | "train" => Some(Split::Discovery),
            "validation" | "val" | "test" => Some(Split::Validation),
            _ => fail!(BadDataset, "{at}: the split {split:?} is not discovery or validation"),
        };
        let difficulty = match keyword(&difficulty).as_str() {
            _ if role != Role::Changing => None,
            "" | "na" | "none" | "null" => None,
            "easy" => Some(Difficulty::Easy),
            "hard" => Some(Difficulty::Hard),
            _ => fail!(BadDataset, "{at}: the difficulty {difficulty:?} is not easy or hard"),
        };
        Ok(Self { place, group, role, text, split, difficulty })
    }
}

pub fn assemble(entries: Vec<Entry>) -> Result<ProbeSet> {
    ensure!(!entries.is_empty(), BadDataset, "the file holds no prompts");
    ensure!(
        entries.len() <= MAX_PROMPTS,
        TooLarge,
        "the set has {} prompts, and the limit is {MAX_PROMPTS}",
        entries.len()
    );
    // "Cats" and "cats" are one group, under its commonest spelling.
    let order = entries.iter().map(|entry| entry.group.to_lowercase()).unique().collect_vec();
    ensure!(order.len() <= MAX_GROUPS, TooLarge, "the set has {} groups, and the limit is {MAX_GROUPS}", order.len());
    let mut members = entries.into_iter().into_group_map_by(|entry| entry.group.to_lowercase());
    let groups = order.iter().filter_map(|key| members.remove(key)).map(group).try_collect()?;
    Ok(ProbeSet { groups })
}

fn group(mut entries: Vec<Entry>) -> Result<Group> {
    let name = commonest_spelling(entries.iter().map(|entry| &entry.group));
    ensure!(
        entries.len() <= MAX_GROUP_PROMPTS,
        TooLarge,
        "group {name:?} has {} prompts, and the limit is {MAX_GROUP_PROMPTS}",
        entries.len()
    );
    let anchor = match entries.iter().filter(|entry| entry.role == Role::Anchor).collect_vec().as_slice() {
        [anchor] => anchor.text.clone(),
        [] => fail!(BadDataset, "group {name:?}, which starts at {}, has no anchor", entries[0].place),
        [first, second, ..] => {
            fail!(BadDataset, "group {name:?}, {}: a second anchor, after the one at {}", second.place, first.place)
        }
    };
    let mut seen = HashMap::new();
    for entry in &entries {
        if let Some(first) = seen.insert(&entry.text, &entry.place) {
            fail!(
                BadDataset,
                "group {name:?}, {}: the text repeats {first}; a prompt may stand once in a group",
                entry.place
            );
        }
    }
    let start = entries[0].place.clone();
    entries.retain(|entry| entry.role != Role::Anchor);
    match (entries.iter().find(|entry| entry.split.is_none()), entries.iter().any(|entry| entry.split.is_some())) {
        (Some(entry), true) => fail!(
            BadDataset,
            "group {name:?}, {}: the split is empty; give it for all of a group's prompts or for none",
            entry.place
        ),
        (Some(_), false) => draw_split(&mut entries),
        (None, _) => {}
    }
    let (mut discovery, mut validation) = (Variants::default(), Variants::default());
    for entry in entries {
        let variants = if entry.split == Some(Split::Discovery) { &mut discovery } else { &mut validation };
        if entry.role == Role::Preserving {
            variants.preserving.push(entry.text);
        } else {
            variants.changing.push(entry.text);
            variants.difficulty.push(entry.difficulty);
        }
    }
    for (role, found, held_out) in [
        (Role::Preserving, discovery.preserving.len(), validation.preserving.len()),
        (Role::Changing, discovery.changing.len(), validation.changing.len()),
    ] {
        ensure!(
            found >= 2 && held_out >= 1,
            BadDataset,
            "group {name:?}, which starts at {start}, has {found} {role} prompts for discovery and {held_out} for validation; it needs at least 2 and 1"
        );
    }
    Ok(Group { name, anchor, discovery, validation })
}

/// Halves each role, and each difficulty within it, in an order that only the texts decide.
fn draw_split(entries: &mut [Entry]) {
    for role in [Role::Preserving, Role::Changing] {
        let of_role = entries.iter_mut().filter(|entry| entry.role == role);
        let shuffled =
            of_role.sorted_by_cached_key(|entry| (entry.difficulty, Digest::of(format!("split 1\n{}", entry.text))));
        for (entry, split) in shuffled.zip([Split::Discovery, Split::Validation].into_iter().cycle()) {
            entry.split = Some(split);
        }
    }
}
