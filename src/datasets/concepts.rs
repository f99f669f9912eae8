//! A concept set: for each concept, pairs of words that differ by it.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Dataset, DatasetKind, NamedFile, commonest_spelling, keyword,
    table::{self, Column},
};
use crate::domain::{Result, ensure, fail};

const MAX_CONCEPTS: usize = 200;
const MAX_PAIRS_A_CONCEPT: usize = 1000;
const MAX_PAIRS: usize = 20_000;
const MAX_WORD_BYTES: usize = 200;

const CONCEPT: Column = Column { headings: &["concept", "name", "file"], required: true };
const CATEGORY: &[&str] = &["category", "group", "type"];
const FIRST: Column =
    Column { headings: &["first", "word0", "worda", "source", "singular", "base", "word"], required: true };
const SECOND: Column =
    Column { headings: &["second", "word1", "wordb", "target", "plural", "derived", "translation"], required: true };
const COUNTED_FROM_ONE: [Column; 2] =
    [Column { headings: &["word1"], required: true }, Column { headings: &["word2"], required: true }];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConceptSet {
    /// Sorted by name.
    pub concepts: Vec<Concept>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Concept {
    pub name: String,
    pub category: Option<String>,
    /// The contrast is the second word less the first. A repeated pair counts twice.
    pub pairs: Vec<[String; 2]>,
}

impl Dataset for ConceptSet {
    const KIND: DatasetKind = DatasetKind::ConceptSet;

    fn parse(files: &[NamedFile]) -> Result<Self> {
        let (mut concepts, mut categories) = (Vec::new(), Vec::new());
        for file in files.iter().filter(|file| !file.is_litter()) {
            let read = file.text().and_then(|text| {
                if keyword(file.stem()) == "categories" {
                    categories.extend(read_categories(&text)?);
                } else {
                    concepts.extend(read_concepts(file.stem(), &text)?);
                }
                Ok(())
            });
            read.map_err(|error| if file.name.is_empty() { error } else { error.about(&file.name) })?;
        }
        concepts.sort_by(|a, b| a.name.cmp(&b.name));
        for (line, name, category) in categories {
            let exact = concepts.iter().position(|concept| {
                concept.name == name || name.rsplit_once('.').is_some_and(|(stem, _)| stem == concept.name)
            });
            let Some(at) = exact.or_else(|| {
                concepts.iter().positions(|concept| keyword(&concept.name) == keyword(&name)).exactly_one().ok()
            }) else {
                fail!(BadDataset, "categories, row {line}: there is no concept {name:?}")
            };
            let before = concepts[at].category.replace(category.clone());
            ensure!(
                before.is_none_or(|before| before == category),
                BadDataset,
                "categories, row {line}: {name:?} is given two categories"
            );
        }
        Self { concepts }.checked()
    }

    fn builtin() -> Result<Self> {
        Self::parse(&[NamedFile { name: String::new(), bytes: include_bytes!("../../assets/concepts.csv").into() }])
    }

    fn summary(&self) -> serde_json::Value {
        let each = self.concepts.iter().map(|concept| {
            (concept.name.clone(), serde_json::json!({"pairs": concept.pairs.len(), "first_pair": concept.pairs.first(), "category": concept.category}))
        });
        serde_json::json!({"concepts": each.collect::<serde_json::Map<_, _>>()})
    }
}

impl ConceptSet {
    fn checked(mut self) -> Result<Self> {
        let pairs: usize = self.concepts.iter().map(|concept| concept.pairs.len()).sum();
        ensure!(pairs > 0, BadDataset, "the files hold no word pairs");
        ensure!(
            self.concepts.len() <= MAX_CONCEPTS && pairs <= MAX_PAIRS,
            TooLarge,
            "a set may hold {MAX_CONCEPTS} concepts and {MAX_PAIRS} pairs"
        );
        if let Some(name) = self.concepts.iter().map(|concept| &concept.name).duplicates().next() {
            fail!(BadDataset, "two files hold the concept {name:?}");
        }
        for Concept { name, pairs, .. } in &self.concepts {
            ensure!(
                (1..=200).contains(&name.len()) && !name.contains(char::is_control),
                BadDataset,
                "a concept's name has 1 to 200 bytes, on one line"
            );
            ensure!(
                pairs.len() <= MAX_PAIRS_A_CONCEPT,
                TooLarge,
                "{name:?} has {} pairs, and the limit is {MAX_PAIRS_A_CONCEPT}",
                pairs.len()
            );
            let usable = |word: &String| (1..=MAX_WORD_BYTES).contains(&word.len()) && !word.contains('\n');
            ensure!(
                pairs.iter().flatten().all(usable),
                BadDataset,
                "{name:?} has a word that is empty, over {MAX_WORD_BYTES} bytes, or on several lines"
            );
        }
        let spellings = self
            .concepts
            .iter()
            .filter_map(|concept| concept.category.clone())
            .into_group_map_by(|name| name.to_lowercase());
        for category in self.concepts.iter_mut().filter_map(|concept| concept.category.as_mut()) {
            *category = commonest_spelling(spellings[&category.to_lowercase()].iter());
        }
        Ok(self)
    }
}

fn read_categories(text: &str) -> Result<Vec<(usize, String, String)>> {
    let columns = [CONCEPT, Column { headings: CATEGORY, required: true }];
    let rows = if table::has_header(text, &columns) { table::read(text, &columns)? } else { table::read_pairs(text)? };
    Ok(rows
        .into_iter()
        .map(|table::Row { line, cells: [name, category] }| (line, name, category))
        .filter(|row| !row.2.is_empty())
        .collect())
}

/// One concept's pairs, or a table of several concepts, or a set as it is shown.
fn read_concepts(name: &str, text: &str) -> Result<Vec<Concept>> {
    if text.trim_start().starts_with('{') {
        let set = serde_json::from_str::<ConceptSet>(text);
        return set
            .map(|set| set.concepts)
            .or_else(|error| fail!(BadDataset, "the JSON is not a concept set: {error}"));
    }
    let columns = [CONCEPT, Column { headings: CATEGORY, required: false }, FIRST, SECOND];
    if table::has_header(text, &columns) {
        let rows = table::read(text, &columns)?;
        if let Some(row) = rows.iter().find(|row| [0, 2, 3].iter().any(|&cell| row.cells[cell].is_empty())) {
            fail!(BadDataset, "row {} lacks its concept or one of its words", row.line);
        }
        let concept = |rows: Vec<[String; 4]>| {
            let (name, categories) = (
                commonest_spelling(rows.iter().map(|row| &row[0])),
                rows.iter().map(|row| &row[1]).filter(|category| !category.is_empty()),
            );
            ensure!(
                categories.clone().map(|name| name.to_lowercase()).all_equal(),
                BadDataset,
                "{name:?} is given two categories"
            );
            let category = Some(commonest_spelling(categories)).filter(|category| !category.is_empty());
            Ok(Concept {
                name,
                category,
                pairs: rows.into_iter().map(|[_, _, first, second]| [first, second]).collect(),
            })
        };
        return rows
            .into_iter()
            .map(|row| row.cells)
            .into_group_map_by(|cells| cells[0].to_lowercase())
            .into_values()
            .map(concept)
            .collect();
    }
    let header =
        [[FIRST, SECOND], COUNTED_FROM_ONE].into_iter().find(|columns| table::starts_with_header(text, columns));
    let rows = header.map_or_else(|| table::read_pairs(text), |columns| table::read(text, &columns))?;
    if let Some(row) = rows.iter().find(|row| row.cells.iter().any(|word| word.is_empty() || word.contains('\n'))) {
        fail!(BadDataset, "row {} has a word that is empty or runs over a line", row.line);
    }
    let pairs = rows.into_iter().map(|row| row.cells).collect();
    Ok(vec![Concept { name: if name.is_empty() { "concept" } else { name }.into(), category: None, pairs }])
}
