//! Checks a finished answer against the rules of its schema that no grammar could enforce.

use std::cell::Cell;
use std::collections::HashMap;
use std::panic::resume_unwind;

use jsonschema::{Keyword, ValidationError, Validator};
use serde_json::{Value, json};
use tailrace_core::{Answer, Error, ErrorKind};

use super::compiler::{on_deep_stack, summary, unusable};
use super::schema::{add_rule, for_each_subschema};

/// The most references that are followed for one answer. Those that loop or fan out would never end a check.
const MAX_REFERENCES: usize = 100_000;
const REFERENCE_COUNTER: &str = "x-reference-counter";

#[derive(Default)]
pub(crate) struct OutputCheck {
    answer: Option<Validator>,
    tools: HashMap<String, Validator>,
}

thread_local! {
    /// Each check runs on a new thread, so this counts for one answer.
    static REFERENCES_FOLLOWED: Cell<usize> = const { Cell::new(0) };
}

impl Drop for OutputCheck {
    /// Dropping a validator recurses as deeply as building it did.
    fn drop(&mut self) {
        if !self.is_empty() {
            let validators = (self.answer.take(), std::mem::take(&mut self.tools));
            _ = on_deep_stack(move || {
                drop(validators);
                Ok(())
            });
        }
    }
}

impl OutputCheck {
    pub fn is_empty(&self) -> bool {
        self.answer.is_none() && self.tools.is_empty()
    }

    pub(super) fn add_answer(&mut self, schema: &Value) -> Result<(), Error> {
        self.answer = Some(Self::validator(schema)?);
        Ok(())
    }

    pub(super) fn add_tool(&mut self, name: &str, schema: &Value) -> Result<(), Error> {
        self.tools.insert(name.to_owned(), Self::validator(schema)?);
        Ok(())
    }

    fn validator(schema: &Value) -> Result<Validator, Error> {
        let mut schema = schema.clone();
        for_each_subschema(&mut schema, &mut |inner| {
            if let Value::Object(keywords) = inner
                && let Some(reference) = keywords.shift_remove("$ref")
            {
                add_rule(keywords, json!({"allOf": [{REFERENCE_COUNTER: true}, {"$ref": reference}]}));
            }
        });
        let options = jsonschema::options()
            .should_validate_formats(true)
            .with_keyword(REFERENCE_COUNTER, |_, _, _| Ok(Box::new(ReferenceCounter)));
        options.build(&schema).map_err(unusable)
    }

    /// Checks an answer that has reached an end token, which may take a while. The answer `may_be_cut_off` if that is
    /// one of the request's own stop tokens, which can come anywhere.
    pub fn run(&self, answer: &Answer, may_be_cut_off: bool) -> Result<(), Error> {
        on_deep_stack(|| {
            let calls = answer.tool_calls();
            for call in &calls {
                let what = format!("the call of `{}`", call.name);
                validate(self.tools.get(&call.name), &call.arguments, &what, may_be_cut_off)?;
            }
            validate(self.answer.as_ref().filter(|_| calls.is_empty()), &answer.text(), "the answer", may_be_cut_off)
        })
    }
}

fn validate(validator: Option<&Validator>, text: &str, what: &str, may_be_cut_off: bool) -> Result<(), Error> {
    let Some(validator) = validator else { return Ok(()) };
    let value = match serde_json::from_str::<Value>(text) {
        Ok(value) => value,
        // The parser has read the markup in another way than the grammar, and the result must not pass for a whole one.
        Err(error) if error.is_eof() && !may_be_cut_off => {
            return Err(Error::new(ErrorKind::InvalidOutput, format!("{what} is unfinished JSON; draw again")));
        }
        Err(_) => return Ok(()),
    };
    validator.validate(&value).map_err(|error| {
        let message = format!(
            "{what} breaks a rule of its schema that cannot be enforced while it is written, at `#{}`: {}; \
            state the rule in the prompt, or draw again",
            error.instance_path(),
            summary(&error),
        );
        Error::new(ErrorKind::InvalidOutput, message)
    })
}

/// A keyword that stands before each `$ref`.
struct ReferenceCounter;

impl<'i> Keyword<'i> for ReferenceCounter {
    fn validate(&self, instance: &'i Value) -> Result<(), ValidationError<'i>> {
        self.is_valid(instance);
        Ok(())
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        REFERENCES_FOLLOWED.set(REFERENCES_FOLLOWED.get() + 1);
        if REFERENCES_FOLLOWED.get() > MAX_REFERENCES {
            // Failing would only send the validator on to its next alternative. This ends the checking thread quietly.
            resume_unwind(Box::new(()));
        }
        true
    }
}
