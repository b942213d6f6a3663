//! Writes a `tokenizer.json` for a vocabulary that comes without one.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::added::{Added, Numbered};

/// SentencePiece's kinds of piece, which GGUF numbers alike. Control pieces are 3.
pub(crate) mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const USER_DEFINED: i32 = 4;
}

/// Real pieces are far shorter, and finding a piece's merges takes the square of its length.
const MAX_MERGED_BYTES: usize = 512;

#[derive(prost::Message)]
pub(crate) struct VocabularyPiece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    /// Zero, for unset, is normal too.
    #[prost(int32, tag = "3")]
    pub kind: i32,
}

impl Added {
    pub fn among(pieces: &[VocabularyPiece]) -> impl Iterator<Item = (usize, Self)> {
        // Runs of spaces are left to the merges, since the text does not have their `▁` yet.
        let is_added = |piece: &VocabularyPiece| {
            (kind::UNKNOWN..=kind::USER_DEFINED).contains(&piece.kind) && !piece.text.starts_with('▁')
        };
        let added = pieces.iter().enumerate().filter(move |(_, piece)| is_added(piece));
        added.map(|(id, piece)| (id, Self::new(&piece.text, piece.kind != kind::USER_DEFINED)))
    }
}

/// How byte-level BPE cuts a text into words.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Splitting {
    Gpt2,
    /// As `Gpt2`, with each digit by itself.
    Digits,
    Llama3,
    Qwen2,
    /// As `Qwen2`, with combining marks counted as letters.
    Qwen35,
    DeepSeek3,
    Tekken,
    Gpt4o,
}

impl Splitting {
    /// Each pattern cuts the pieces that the one before it leaves. With none, the byte-level stage uses its own.
    pub(super) fn patterns(self) -> Vec<String> {
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        let (letter, letters) =
            if self == Self::Qwen35 { (r"\p{L}\p{M}", r"[\p{L}\p{M}]+") } else { (r"\p{L}", r"\p{L}+") };
        let words = format!("{CONTRACTION}|{LEAD}{letters}");
        let by_case = |end: &str| format!("{LEAD}{UPPER}*{LOWER}+{end}|{LEAD}{UPPER}+{LOWER}*{end}");
        let (words, digits, slash) = match self {
            Self::Gpt2 | Self::Digits => return Vec::new(),
            Self::DeepSeek3 => {
                let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
                return vec![r"\p{N}{1,3}".to_owned(), "[一-龥぀-ゟ゠-ヿ]+".to_owned(), format!("{words}|{SPACES}")];
            }
            Self::Llama3 => (words, "{1,3}", ""),
            Self::Qwen2 | Self::Qwen35 => (words, "", ""),
            Self::Tekken => (by_case(""), "", "/"),
            Self::Gpt4o => (by_case(&format!("{CONTRACTION}?")), "{1,3}", "/"),
        };
        vec![format!(r"{words}|\p{{N}}{digits}| ?[^\s{letter}\p{{N}}]+[\r\n{slash}]*|{SPACES}")]
    }
}

/// `strips_space` takes away the space that was put before a text.
pub(super) fn sentencepiece_decoder(strips_space: bool) -> Value {
    json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(strips_space), "stop": 0},
    ]})
}

pub(crate) struct Recipe {
    stages: Value,
    pub added: BTreeMap<usize, Added>,
    /// The tokens that are put around a text.
    pub first: Option<(usize, String)>,
    pub last: Option<(usize, String)>,
}

impl Recipe {
    fn new(stages: Value) -> Self {
        Self { stages, added: BTreeMap::new(), first: None, last: None }
    }

    pub fn byte_level<'a>(
        vocabulary: Map<String, Value>,
        merges: impl Iterator<Item = &'a str>,
        splitting: Splitting,
        adds_space: bool,
    ) -> Self {
        let patterns = splitting.patterns();
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": false, "use_regex": patterns.is_empty()});
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let splits = Vec::from_iter(patterns.iter().map(split));
        let digits = (splitting == Splitting::Digits).then(|| json!({"type": "Digits", "individual_digits": true}));
        Self::new(json!({
            "normalizer": matches!(splitting, Splitting::Qwen2 | Splitting::Qwen35).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": Vec::from_iter(splits.iter().chain(&digits).chain([&bytes]))},
            "decoder": bytes,
            "model": {
                "type": "BPE", "vocab": vocabulary, "merges": Vec::from_iter(merges.filter_map(|merge| merge.split_once(' '))),
                "ignore_merges": matches!(splitting, Splitting::Llama3 | Splitting::Tekken),
            },
        }))
    }

    /// SentencePiece's BPE merges whichever neighbours make the piece with the best score.
    /// `prepend` says which texts get a space in front: `always`, `first` or `never`.
    pub fn sentencepiece(pieces: &[VocabularyPiece], prepend: &str) -> Self {
        let known = HashSet::<&str>::from_iter(pieces.iter().map(|piece| piece.text.as_str()));
        let is_mergeable = |piece: &&VocabularyPiece| {
            matches!(piece.kind, 0 | kind::NORMAL | kind::USER_DEFINED) && piece.text.len() <= MAX_MERGED_BYTES
        };
        let mut ranked = Vec::from_iter(pieces.iter().filter(is_mergeable));
        // The user's own pieces are never cut, whatever their score.
        let is_own = |piece: &VocabularyPiece| piece.kind == kind::USER_DEFINED;
        ranked.sort_by(|a, b| is_own(b).cmp(&is_own(a)).then(b.score.total_cmp(&a.score)));
        let halves =
            ranked.iter().flat_map(|piece| piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at)));
        Self::with_merges(pieces, halves.filter(|(left, right)| known.contains(left) && known.contains(right)), prepend)
    }

    /// A vocabulary like SentencePiece's, whose merges are listed.
    pub fn with_merges<'a>(
        pieces: &[VocabularyPiece],
        merges: impl Iterator<Item = (&'a str, &'a str)>,
        prepend: &str,
    ) -> Self {
        let ids: HashMap<&str, usize> =
            pieces.iter().enumerate().rev().map(|(id, piece)| (piece.text.as_str(), id)).collect();
        let merges = Vec::from_iter(merges);
        let unknown = pieces.iter().find(|piece| piece.kind == kind::UNKNOWN).map(|piece| &piece.text);
        let mut recipe = Self::new(json!({
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false},
            "decoder": sentencepiece_decoder(prepend != "never"),
            "model": {
                "type": "BPE", "vocab": BTreeMap::from_iter(&ids), "merges": merges, "unk_token": unknown, "fuse_unk": true,
                "byte_fallback": true,
            },
        }));
        recipe.added.extend(Added::among(pieces));
        recipe
    }

    /// Puts a space even before a text that starts with one, as SentencePiece itself does.
    pub fn always_prepend(&mut self) {
        self.stages["pre_tokenizer"] = Value::Null;
        self.stages["normalizer"] = json!({"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]});
    }

    pub fn word_piece(vocabulary: Map<String, Value>, unknown: &str) -> Self {
        Self::new(json!({
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece", "vocab": vocabulary, "unk_token": unknown, "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        }))
    }

    pub fn id_of(&self, token: &str) -> Option<usize> {
        let added = || self.added.iter().find(|(_, added)| added.content == token).map(|(&id, _)| id);
        self.stages["model"]["vocab"][token].as_u64().map(|id| id as usize).or_else(added)
    }

    pub fn into_json(self) -> Value {
        let Self { stages: mut file, added, first, last } = self;
        file["added_tokens"] = added.into_iter().map(|(id, token)| json!(Numbered { id, token })).collect();
        let layout = |sequence: &str, type_id: u32| {
            let marker = |(_, token): &(usize, String)| json!({"SpecialToken": {"id": token, "type_id": type_id}});
            let text = json!({"Sequence": {"id": sequence, "type_id": type_id}});
            Vec::from_iter(first.iter().map(marker).chain([text]).chain(last.iter().map(marker)))
        };
        let (single, pair) = (layout("A", 0), [layout("A", 0), layout("B", 1)].concat());
        let meaning =
            |(id, token): (usize, String)| (token.clone(), json!({"id": token, "ids": [id], "tokens": [token]}));
        let meanings = Map::from_iter(first.into_iter().chain(last).map(meaning));
        file["post_processor"] =
            json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": meanings});
        file
    }
}
