//! Python's `%`: the remainder of numbers, and the formatting of strings.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value};

use super::python::{repr, to_text};

/// The largest width or precision of a field. Each costs memory that the template's fuel does not count.
const MAX_FIELD_WIDTH: usize = 4096;

pub(super) fn percent(left: &Value, right: &Value) -> Result<Value, Error> {
    match left.as_str() {
        Some(pattern) if right.is_tuple() => printf(pattern, &Vec::from_iter(right.try_iter()?)),
        Some(pattern) => printf(pattern, std::slice::from_ref(right)),
        None => {
            remainder(left, right).ok_or_else(|| invalid(format!("cannot compute {} % {}", repr(left), repr(right))))
        }
    }
}

/// Jinja's `format` filter. Keyword arguments arrive as one mapping.
pub(super) fn format_filter(pattern: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    printf(&to_text(pattern), &arguments.into_values())
}

/// The remainder has the sign of the divisor, as in Python.
fn remainder(left: &Value, right: &Value) -> Option<Value> {
    let integer = |value: &Value| match value.kind() {
        ValueKind::Bool => Some(i128::from(value.is_true())),
        _ => i128::try_from(value.clone()).ok().filter(|_| value.is_integer()),
    };
    if let Some((left, right)) = integer(left).zip(integer(right)) {
        let rest = left.checked_rem(right)?;
        let rest = if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest };
        return Some(i64::try_from(rest).map_or(rest.into(), Value::from));
    }
    let left = f64::try_from(left.clone()).ok()?;
    let right = f64::try_from(right.clone()).ok()?;
    let rest = left % right;
    let rest = if rest != 0.0 && (rest < 0.0) != (right < 0.0) { rest + right } else { rest.copysign(right) };
    (right != 0.0).then(|| rest.into())
}

fn printf(pattern: &str, arguments: &[Value]) -> Result<Value, Error> {
    let mut text = String::new();
    let mut rest = pattern;
    let mut unused = arguments.iter();
    while let Some((literal, field)) = rest.split_once('%') {
        text += literal;
        let (key, field) = match field.strip_prefix('(').and_then(|field| field.split_once(')')) {
            Some((key, field)) => (Some(key), field),
            None => (None, field),
        };
        let mut after_flags = field.trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .".contains(c)).chars();
        let flags = &field[..field.len() - after_flags.as_str().len()];
        let conversion = after_flags.next().ok_or_else(|| invalid("a format ends inside a `%` field".to_owned()))?;
        rest = after_flags.as_str();
        if conversion == '%' {
            text.push('%');
            continue;
        }
        let argument = match key {
            Some(key) => arguments.first().and_then(|map| entry(map, key)),
            None => unused.next().cloned(),
        };
        let argument = argument.ok_or_else(|| invalid("a format has more `%` fields than arguments".to_owned()))?;
        text += &convert(flags, conversion, argument)?;
    }
    // A mapping or a list need not be used.
    let may_be_unused = matches!(arguments, [only] if matches!(only.kind(), ValueKind::Map | ValueKind::Seq));
    if unused.next().is_some() && !may_be_unused {
        return Err(invalid("a format has fewer `%` fields than arguments".to_owned()));
    }
    Ok((text + rest).into())
}

/// A mapping's value for `key`, even if that value is undefined.
fn entry(map: &Value, key: &str) -> Option<Value> {
    map.as_object()?.get_value(&key.into())
}

/// One field. `flags` is all that stands between the `%` and the letter of its `conversion`.
fn convert(flags: &str, conversion: char, argument: Value) -> Result<String, Error> {
    let (width, precision) = flags.split_once('.').map_or((flags, None), |(width, rest)| (width, Some(rest)));
    let number = |digits: &str| match digits.trim_start_matches(['#', '-', '+', ' ']) {
        "" => Ok(0),
        digits => digits.parse().ok().filter(|&number| number <= MAX_FIELD_WIDTH).ok_or_else(|| {
            invalid(format!("a `%` field's width and precision may be at most {MAX_FIELD_WIDTH}; got {digits}"))
        }),
    };
    let width = number(width)?;
    let precision = precision.map(number).transpose()?;
    let (conversion, argument) = match conversion {
        's' | 'r' => {
            let text = if conversion == 's' { to_text(&argument) } else { repr(&argument) };
            let text = String::from_iter(text.chars().take(precision.unwrap_or(usize::MAX)));
            return Ok(if flags.contains('-') { format!("{text:<width$}") } else { format!("{text:>width$}") });
        }
        'd' | 'i' | 'u' if argument.kind() == ValueKind::Number && !argument.is_integer() => {
            ('d', Value::from(f64::try_from(argument)? as i128))
        }
        _ => (conversion, argument),
    };
    format(FormatStyle::Printf, &format!("%{flags}{conversion}"), &[argument])
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
