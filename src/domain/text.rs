//! Text that a sandbox chose, on its way to a person.

/// Escapes whatever a terminal would act on, or would show out of order.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => printable.push(character),
            _ => printable.extend(character.escape_debug()),
        }
    }
    printable
}

/// Printable, and about `most` characters long. The middle goes, as either end may say the most.
pub fn excerpt(text: &str, most: usize) -> String {
    let whole = Vec::from_iter(printable(text).chars());
    if whole.len() <= most {
        return String::from_iter(whole);
    }
    let (start, end) = (&whole[..most / 2], &whole[whole.len() - most / 2..]);
    let left_out = whole.len() - start.len() - end.len();
    format!("{}[{left_out} more]{}", String::from_iter(start), String::from_iter(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}\"é"), "a\\u{1b}[2J\\n\\u{202e}\"é");
    }

    #[test]
    fn an_excerpt_keeps_both_ends_and_says_what_it_leaves_out() {
        assert_eq!(excerpt("é\u{200b}", 9), "é\\u{200b}");
        assert_eq!(excerpt(&format!("/a/{}/merge", "é".repeat(500)), 12), "/a/ééé[497 more]/merge");
    }
}
