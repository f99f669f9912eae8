//! Pair files, corpora and treebanks as people save them.

use forebear::{
    datasets::{ConceptSet, Corpus, Dataset, NamedFile, Treebank},
    domain::Result,
};
use itertools::Itertools;

fn parse<D: Dataset>(files: &[(&str, &str)]) -> Result<D> {
    D::parse(
        &files
            .iter()
            .map(|(name, text)| NamedFile { name: name.to_string(), bytes: text.as_bytes().into() })
            .collect_vec(),
    )
}

#[test]
fn a_pair_file_saved_another_way_means_the_same() {
    let clean = "living room\tsalon\ncoffee\tcafé\nsix\tsix\ncoffee\tcafé";
    for text in [
        clean.to_owned(),
        format!("\u{feff}{}\r\n\r\n", clean.replace('\n', "\r\n")),
        clean.replace('\t', ","),
        "Note,SECOND,first\n,salon,living room\nx,café,coffee\n,six,six\n,café,coffee".into(),
        clean.replace('\t', " ; ").replace('\n', ";\n;;\n"),
        format!("My pairs, second draft\t\n\nWord 1\tWord 2\n{clean}"),
        clean.replace('é', "e\u{301}").replace(' ', "\u{a0}"),
    ] {
        let concept = parse::<ConceptSet>(&[("pairs/[a - b + c].txt", &text)]).unwrap().concepts.remove(0);
        assert_eq!(concept.name, "[a - b + c]");
        assert_eq!(
            concept.pairs,
            [["living room", "salon"], ["coffee", "café"], ["six", "six"], ["coffee", "café"]],
            "{text}"
        );
    }
    assert_eq!(
        parse::<ConceptSet>(&[("a", "cat  cats\ndog dogs")]).unwrap().concepts[0].pairs,
        [["cat", "cats"], ["dog", "dogs"]]
    );
    assert_eq!(parse::<ConceptSet>(&[("a", "one\ttwo\nfirst\tsecond")]).unwrap().concepts[0].pairs.len(), 2);
    for (text, message) in [
        ("cat\ndog\tdogs\nox\toxen", "a.txt: row 1 has 1 cells"),
        ("cat\tcats\n\ndog\tdogs\thounds", "a.txt: row 3 has 3 cells"),
    ] {
        assert!(parse::<ConceptSet>(&[("a.txt", text)]).unwrap_err().detail.starts_with(message));
    }
}

#[test]
fn categories_come_from_their_own_file() {
    let with = |categories| {
        parse::<ConceptSet>(&[
            ("Categories.csv", categories),
            ("[a - b].txt", "x\ty"),
            ("c.tsv", "x\tz"),
            (".DS_Store", "\0"),
        ])
    };
    for categories in ["concept,category\n[a - b],verbs\nc.tsv,Verbs", "a-b;verbs\nC;verbs"] {
        assert!(with(categories).unwrap().concepts.iter().all(|concept| concept.category.as_deref() == Some("verbs")));
    }
    assert!(with("concept,category\nd,verbs").unwrap_err().detail.contains("row 2: there is no concept \"d\""));
}

#[test]
fn the_built_in_sets_are_large_enough() {
    let concepts = ConceptSet::builtin().unwrap().concepts;
    assert!(concepts.len() >= 12 && concepts.iter().all(|concept| concept.pairs.iter().unique().count() >= 30));
    assert_eq!(concepts.iter().filter_map(|concept| concept.category.as_ref()).unique().count(), 4);
    assert_eq!(Corpus::builtin().unwrap().texts().len(), 10);
}

#[test]
fn a_corpus_is_a_text_a_line_unless_it_is_wrapped_prose() {
    let texts = [
        "The harbour was quiet in the early morning, and the boats had not yet come back.",
        "A woman opened her shop, swept the floor and put the bread in the window.",
    ];
    let wrapped = texts.map(|text| text.replace("boats ", "boats\r\n").replace("put ", "put\r\n")).join("\r\n\r\n");
    let records = texts.map(|text| serde_json::json!({"Text": text})).iter().join("\n");
    for file in [
        texts.join("\n"),
        format!("\n{}\n\n", texts.join("\n\n")),
        wrapped,
        records,
        format!("id;text\n1;{}\n2;{}", texts[0], texts[1]),
    ] {
        assert_eq!(parse::<Corpus>(&[("", &file)]).unwrap().texts(), texts);
    }
    assert_eq!(
        parse::<Corpus>(&[("", "Models read images, text, and audio\nSo, too, do we")]).unwrap().texts().len(),
        2
    );
    let paired = r#"{"word0": "cat", "word1": "chat", "contexts0": ["a cat"], "contexts1": ["un chat"]}"#;
    assert_eq!(parse::<Corpus>(&[("", paired)]).unwrap().texts(), ["a cat"]);
    assert!(
        parse::<Corpus>(&[("", &format!("{paired}\n{{\"word0\": \"dog\"}}"))]).unwrap_err().detail.starts_with("row 2")
    );
}

#[test]
fn a_treebanks_words_are_found_in_its_text() {
    let row = |id: &str, form: &str, tag: &str, misc: &str| format!("{id}\t{form}\t_\t{tag}\t_\t_\t_\t_\t_\t{misc}");
    let lines = [
        "# text = didn't du pain.".into(),
        row("1-2", "didn't", "_", "_"),
        row("1", "did", "AUX", "_"),
        row("2", "n't", "PART", "_"),
        row("2.1", "eat", "VERB", "_"),
        row("3-4", "du", "_", "_"),
        row("3", "de", "ADP", "_"),
        row("4", "le", "DET", "_"),
        row("5", "pain", "NOUN", "SpaceAfter=No"),
        row("6", ".", "PUNCT", "_"),
        String::new(),
        row("1", "猫", "noun", "_"),
    ];
    let clean = lines.join("\n");
    for text in [
        clean.clone(),
        format!("\u{feff}A title\r\n{}", lines.join("\r\n\r\n")),
        clean.replace("\n\n", "\n").replace('\t', "    "),
    ] {
        let sentences = parse::<Treebank>(&[("", &text)]).unwrap().sentences;
        let words = sentences.iter().flat_map(|sentence| {
            sentence.words.iter().map(|(range, tag)| format!("{}/{tag}", &sentence.text[range.clone()]))
        });
        assert_eq!(words.format(" ").to_string(), "did/AUX n't/PART du/ADP du/DET pain/NOUN ./PUNCT 猫/NOUN");
        assert_eq!((sentences.len(), sentences[0].text.as_str()), (2, "didn't du pain."));
    }
    assert!(
        parse::<Treebank>(&[("", &clean.replace("\tNOUN\t_", "\tNOUN"))]).unwrap_err().detail.starts_with("line 9")
    );
}
