//! Probe sets as people save them.

use forebear::{
    datasets::{Dataset, Difficulty, NamedFile, ProbeSet},
    domain::Result,
};
use itertools::Itertools;
use proptest::prelude::*;
use serde_json::json;

pub const TABLE: &str = "group,role,text,difficulty
cats,anchor,How do cats catch prey?,
cats,preserving,\"Cats, how do they catch prey?\",
cats,preserving,How is prey caught by cats?,
cats,preserving,猫はどうやって獲物を捕まえますか,
cats,preserving,How do cats hunt?,
cats,changing,How do cats clean fur?,easy
cats,changing,How do cats find home?,easy
cats,changing,Why is glass transparent?,hard
cats,changing,How is steel made?,hard
";

fn parse(bytes: impl Into<Vec<u8>>) -> Result<ProbeSet> {
    ProbeSet::parse(&[NamedFile { name: String::new(), bytes: bytes.into() }])
}

#[test]
fn a_set_with_no_split_gets_a_balanced_one_whatever_the_order_of_its_rows() {
    let group = parse(TABLE).unwrap().groups.remove(0);
    for split in [&group.discovery, &group.validation] {
        assert_eq!(
            (split.preserving.len(), &split.difficulty[..]),
            (2, &[Some(Difficulty::Easy), Some(Difficulty::Hard)][..])
        );
    }
    let upside_down =
        parse(TABLE.lines().take(1).chain(TABLE.lines().skip(1).collect_vec().into_iter().rev()).join("\n")).unwrap();
    assert_eq!(
        upside_down.groups[0].discovery.prompts().sorted().collect_vec(),
        group.discovery.prompts().sorted().collect_vec()
    );
}

#[test]
fn a_file_saved_another_way_means_the_same() {
    let clean = parse(TABLE).unwrap();
    let separated = |by: &str| TABLE.replace(", ", "\0").replace(',', by).replace('\0', ", ");
    let rows: Vec<Vec<String>> = csv::Reader::from_reader(TABLE.as_bytes()).deserialize().map(Result::unwrap).collect();
    let rows = rows
        .iter()
        .map(|row| json!({"Group": row[0], "role": row[1], "text": row[2], "difficulty": row[3]}))
        .collect_vec();
    for text in [
        format!("\u{feff}{}", TABLE.replace('\n', "\r\n")),
        TABLE.replace('\n', "\r"),
        format!("sep=;\n{}", separated(";")),
        separated("\t"),
        separated(", "),
        format!("My prompts, draft 2,,\n,,,\n{}\n,,,\n\n", TABLE.replace("\ncats,changing", "\n\nCats,CHANGING")),
        TABLE.replace("group,role,text,difficulty", " Group ,ROLE,Prompt,Easy or hard,"),
        rows.iter().join("\r\n\r\n"),
        json!(rows).to_string(),
        serde_json::to_string_pretty(&clean).unwrap(),
    ] {
        assert_eq!(parse(text.clone()).unwrap(), clean, "{text}");
    }
    assert_eq!(
        parse(format!("\u{feff}{TABLE}").encode_utf16().flat_map(u16::to_le_bytes).collect_vec()).unwrap(),
        clean
    );
}

#[test]
fn a_set_that_cannot_work_is_refused_with_the_group_the_row_and_the_reason() {
    for (text, message) in [
        (TABLE.replace("cats,anchor", "cats,preserving"), "group \"cats\", which starts at row 2, has no anchor"),
        (format!("{TABLE}\ncats,anchor,Again?,"), "group \"cats\", row 12: a second anchor"),
        (
            TABLE.replace("changing,How is steel", "chnaging,How is steel"),
            "group \"cats\", row 10: the role \"chnaging\"",
        ),
        (TABLE.replace("How do cats hunt?", ""), "group \"cats\", row 6: the text is empty"),
        (TABLE.replace("How is steel made?", "How do cats hunt?"), "row 10: the text repeats row 6"),
        (TABLE.replace("steel made?", "steel made, and where?"), "row 10 has more cells than the header"),
        (TABLE.lines().take(8).join("\n"), "has 1 changing prompts for discovery and 1 for validation"),
        (TABLE.replace("role", "purpose"), "needs the columns group, role, text"),
        (
            "{\"groups\": [{\"name\": \"a\", \"anchor\": \"b\", \"discovery\": {\"changing\": [[]]}}]}".into(),
            "group \"a\", discovery changing row 1 should be text",
        ),
    ] {
        let detail = parse(text).unwrap_err().detail;
        assert!(detail.contains(message), "{detail}");
    }
}

#[test]
fn quotes_that_are_part_of_a_prompt_stay_in_it() {
    for (typed, prompt) in [
        (r#""Hunt" means what?"#, r#""Hunt" means what?"#),
        (r#""Unclosed"#, r#""Unclosed"#),
        (r#""Say ""hi"", cat""#, r#"Say "hi", cat"#),
        ("Cafe\u{301}\u{a0}cats", "Café cats"),
    ] {
        assert_eq!(parse(TABLE.replace("How do cats catch prey?", typed)).unwrap().groups[0].anchor, prompt);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_table_is_refused_or_keeps_every_row(at in 0..TABLE.len(), byte in prop::sample::select(b"\",;\n\r {[\xff".to_vec())) {
        let mut bytes = TABLE.as_bytes().to_vec();
        bytes.insert(at, byte);
        if let Ok(set) = parse(bytes) {
            prop_assert_eq!(set.groups.iter().flat_map(|group| group.prompts()).count(), 9);
        }
    }
}
