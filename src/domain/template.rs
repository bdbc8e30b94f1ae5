//! Text with `{names}` that a session fills in.

use std::str::FromStr;

use super::{Invalid, SessionId, VarValue, Vars};

/// `{id}` stands for the session's id, and any other name for one of its `vars`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Template(String);

impl Template {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.split(['{', '}']).skip(1).step_by(2)
    }

    pub fn fill(&self, id: &SessionId, vars: &Vars) -> Result<String, Invalid> {
        let parts = self.0.split(['{', '}']).enumerate().map(|(index, part)| match part {
            text if index % 2 == 0 => Ok(text),
            "id" => Ok(id.as_str()),
            name => (vars.get(name).map(VarValue::as_str))
                .ok_or_else(|| Invalid(format!("the session has no `{name}` in its `vars`"))),
        });
        parts.collect()
    }
}

impl FromStr for Template {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let template = Self(text.to_owned());
        let braces: String = text.matches(['{', '}']).collect();
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        };
        if braces != "{}".repeat(braces.len() / 2) || !template.names().all(is_name) {
            return Err(Invalid::new("braces must pair up round a name, as in `{tenant}`"));
        }
        Ok(template)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_filled_or_reported() {
        let template: Template = "t/{tenant}/{id}".parse().unwrap();
        let id = "s1".parse().unwrap();
        let vars = Vars::from([("tenant".to_owned(), "acme".parse().unwrap())]);
        assert_eq!(template.fill(&id, &vars).unwrap(), "t/acme/s1");
        assert!(template.fill(&id, &Vars::new()).unwrap_err().0.contains("`tenant`"));
        for text in ["{", "}a{", "{}", "{a{b}}", "{a b}"] {
            assert!(text.parse::<Template>().is_err(), "{text}");
        }
    }
}
