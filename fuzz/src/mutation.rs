//! Mutates JSON as a tree. Most changes to its bytes would only test `serde_json`.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Deserializer, Value, json};

/// One mutation in so many is libFuzzer's own, of the bytes.
const BYTEWISE_ONE_IN: u32 = 8;
/// The most that one mutation adds to a string.
const STRING_GROWTH: usize = 32;

/// For `fuzz_mutator!`. It changes the JSON value with which the input begins, and keeps whatever follows that.
pub fn mutate_json(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let mut values = Deserializer::from_slice(&data[..size]).into_iter::<Value>();
    let Some(Ok(mut root)) = values.next().filter(|_| rng.u32(..BYTEWISE_ONE_IN) != 0) else {
        return fuzzer_mutate(data, size, max_size);
    };
    let rest = &data[values.byte_offset()..size];
    change(&mut root, &mut rng);
    let mutated = [root.to_string().as_bytes(), rest].concat();
    if mutated.len() > max_size {
        return size.min(max_size);
    }
    data[..mutated.len()].copy_from_slice(&mutated);
    mutated.len()
}

fn change(root: &mut Value, rng: &mut Rng) {
    let donor = pick(root, rng).clone();
    let node = pick(root, rng);
    match (rng.u8(..8), &mut *node) {
        (0, _) => *node = donor,
        (1, _) => *node = rng.choice([json!(null), json!(true), json!(0), json!(""), json!([]), json!({})]).unwrap(),
        (2..4, Value::Number(_)) => {
            // A size appears in the settings and in many shapes, and passes the checks only if all of them agree.
            let old = node.clone();
            replace_all(root, &old, &number_near(&old, rng));
        }
        (_, Value::Number(_)) => *node = number_near(node, rng),
        (_, Value::Null) => *node = donor,
        (_, Value::Bool(flag)) => *flag = !*flag,
        (_, Value::String(text)) => *text = mutated_text(text),
        (2..5, Value::Array(items)) if !items.is_empty() => drop(items.remove(rng.usize(..items.len()))),
        (_, Value::Array(items)) => {
            let item = rng.choice(&*items).cloned().unwrap_or(donor);
            items.insert(rng.usize(..=items.len()), item);
        }
        (kind, Value::Object(fields)) => {
            let key = rng.choice(fields.keys()).cloned().unwrap_or_default();
            match kind {
                2..5 => drop(fields.shift_remove(&key)),
                5 => fields.extend(donor.as_object().cloned().unwrap_or_default()),
                _ => drop(fields.insert(mutated_text(&key), fields.get(&key).cloned().unwrap_or(donor))),
            }
        }
    }
}

/// Walks down at random, so that a small file beside a large one gets an equal share of the mutations.
fn pick<'a>(node: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let len = node.as_array().map(Vec::len).or(node.as_object().map(|fields| fields.len())).unwrap_or(0);
    if len == 0 || rng.u8(..8) == 0 {
        return node;
    }
    let index = rng.usize(..len);
    let child = children(node).nth(index).unwrap();
    pick(child, rng)
}

fn children(node: &mut Value) -> Box<dyn Iterator<Item = &mut Value> + '_> {
    match node {
        Value::Array(items) => Box::new(items.iter_mut()),
        Value::Object(fields) => Box::new(fields.values_mut()),
        _ => Box::new(std::iter::empty()),
    }
}

fn replace_all(node: &mut Value, old: &Value, new: &Value) {
    match node == old {
        true => node.clone_from(new),
        false => children(node).for_each(|child| replace_all(child, old, new)),
    }
}

fn number_near(number: &Value, rng: &mut Rng) -> Value {
    let old = number.as_u64().unwrap_or(1);
    let power = 1u64 << rng.u32(..64);
    match rng.u8(..10) {
        0 => old.wrapping_add(1).into(),
        1 => old.wrapping_sub(1).into(),
        2 => old.wrapping_mul(2).into(),
        3 => (old / 2).into(),
        4 => power.into(),
        5 => (power - 1).into(),
        6 => rng.choice([json!(-1), json!(0), json!(0.5), json!(1e-40), json!(1e39), json!(i64::MIN)]).unwrap(),
        7 => rng.u8(..).into(),
        _ => rng.u8(..17).into(),
    }
}

/// libFuzzer's own mutations bring in the words that the code has compared with.
fn mutated_text(text: &str) -> String {
    let mut bytes = [text.as_bytes(), &[0; STRING_GROWTH]].concat();
    let max_len = bytes.len();
    let len = fuzzer_mutate(&mut bytes, text.len(), max_len);
    String::from_utf8_lossy(&bytes[..len]).into_owned()
}
