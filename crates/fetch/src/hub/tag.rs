//! Which file of a GGUF repository the tag in `owner/name:Q4_K_M` means. The rules are llama.cpp's.

use tailrace_checkpoint::{has_ending, stays_inside};

/// These mark files that go with a model, and are none.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];

/// Splits `owner/name:tag`.
pub(crate) fn split_tag(model: &str) -> Option<(&str, &str)> {
    let is_tag = |tag: &str| !tag.is_empty() && tag.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    model.split_once(':').filter(|(_, tag)| is_tag(tag))
}

/// The models among a repository's files, each by its first part.
pub(super) fn models(files: &[String]) -> Vec<&str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_first = !name.contains("-of-") || name.contains("-00001-of-");
        has_ending(name, ".gguf") && is_first && !COMPANIONS.iter().any(|mark| name.contains(mark))
    };
    let mut models =
        Vec::from_iter(files.iter().map(String::as_str).filter(is_model).filter(|path| stays_inside(path)));
    models.sort_unstable();
    models
}

/// All parts of the model that the tag picks.
pub(crate) fn parts_with_tag(files: &[String], tag: &str) -> Vec<String> {
    let Some(first) = models(files).into_iter().find(|path| has_tag(path, tag)) else { return Vec::new() };
    let stem = first.rsplit_once("00001-of-").map(|(stem, _)| stem);
    let is_part = |path: &&String| {
        let number = stem.and_then(|stem| path.strip_prefix(stem)?.split_once("-of-"));
        *path == first || number.is_some_and(|(number, _)| number.parse::<u32>().is_ok())
    };
    files.iter().filter(is_part).cloned().collect()
}

/// The tag must be a whole word of the path, so that `F16` does not pick `BF16`, nor `Q4_K` pick `Q4_K_M`.
pub(super) fn has_tag(path: &str, tag: &str) -> bool {
    let (path, tag) = (path.to_ascii_lowercase(), tag.to_ascii_lowercase());
    let is_word = |at: usize| {
        (at == 0 || path[..at].ends_with(['-', '.', '/'])) && path[at + tag.len()..].starts_with(['-', '.'])
    };
    path.match_indices(&tag).any(|(at, _)| is_word(at))
}

#[test]
fn a_tag_picks_the_first_model_that_has_it_as_a_word() {
    let files = [
        "m-UD-Q4_K_M.gguf",
        "m-BF16.gguf",
        "m-Q4_K_M.gguf",
        "m.f16.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "mmproj-F32.gguf",
        "../m-Q6_K.gguf",
        "m-Q2_K.txt",
    ]
    .map(str::to_owned);
    let pick = |tag| models(&files).into_iter().find(|path| has_tag(path, tag));
    assert_eq!(pick("q4_k_m"), Some("m-Q4_K_M.gguf"));
    assert_eq!(pick("UD-Q4_K_M"), Some("m-UD-Q4_K_M.gguf"));
    assert_eq!(pick("F16"), Some("m.f16.gguf"));
    assert_eq!(pick("Q8_0"), Some("Q8_0/m-Q8_0-00001-of-00002.gguf"));
    assert_eq!(["Q4_K", "F32", "Q6_K", "Q2_K"].map(pick), [None; 4]);
}
