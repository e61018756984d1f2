#include "job/written_text.h"

namespace bitsmith {

namespace {

// A short run gets only the first few, so the kinds take turns: prose, code, maths, tools, languages, conversation.
constexpr std::string_view kCalibrationPrompts[] = {
    "Write an encyclopedia entry on the Hanseatic League: its founding, chief towns, wars and decline, with dates.",
    "Write a Python class for a bank account that keeps a ledger, with type hints, docstrings and three unit tests.",
    "A bakery sells rolls at $0.75 each or $8 a dozen. Priya needs 41 rolls and pays with a $50 note. What is the most "
    "change she can get? Work step by step.",
    R"(You may call this function: {"name": "find_trains", "description": "List trains between two stations", "parameters": {"type": "object", "properties": {"origin": {"type": "string"}, "destination": {"type": "string"}, "date": {"type": "string", "description": "YYYY-MM-DD"}}, "required": ["origin", "destination"]}}
Reply with the call as JSON inside <tool_call></tool_call>. I need to get from Lyon to Turin on 3 May 2031.)",
    "请用中文讲讲茶叶的种类、制作方法，以及它是怎样传到世界各地的。",
    "My flatmate keeps borrowing my things without asking, and I hate confrontation. What could I say to her?",
    "Erkläre auf Deutsch, wie Gletscher entstehen und wie sie die Landschaft der Alpen geformt haben.",
    "Continue this news report: \"Officials closed the harbour on Tuesday after a cargo ship lost power and drifted",
    "Объясни по-русски, почему Байкал считают уникальным озером и какие угрозы ему грозят.",
    "Complete this function.\n\ndef run_lengths(text: str) -> list[tuple[str, int]]:\n"
    "    \"\"\"Count each run of one letter.\n    >>> run_lengths('aab')\n    [('a', 2), ('b', 1)]\n"
    "    \"\"\"",
    "Describe en español la vida en Tenochtitlan antes de 1519: mercados, agricultura, escuelas y religión.",
    "Find all real x with 2x^2 - 7x + 3 < 0, then integrate the polynomial over that interval. Use LaTeX.",
    "اشرح باللغة العربية كيف تتكوّن الكثبان الرملية، وكيف تتكيف النباتات والحيوانات مع الصحراء.",
    "Write a short biography of a nineteenth-century woman scientist, as a reference work would.",
    "हिंदी में समझाइए कि चंद्रग्रहण क्यों होता है और वैज्ञानिक उससे क्या सीखते हैं।",
    R"(Tools: [{"name": "stock.lookup", "parameters": {"sku": "string", "warehouse": "integer"}}, {"name": "order.create", "parameters": {"sku": "string", "quantity": "integer", "express": "boolean"}}]
Check warehouses 2 and 7 for item KB-4410, then order 25 by express. Give each call as a JSON object with "name" and "arguments", and explain them.)",

    "Write the opening of a mystery story set in a mountain observatory, with plenty of dialogue.",
    "Implement a thread-safe bounded queue in C++17 and explain each use of the condition variable.",
    "Tom is twice as old as Ana was when Tom was as old as Ana is now. Their ages add up to 63. How old is each?",
    "Rewrite this more politely, then in ten words: \"Your invoice is wrong again. Fix it today or we cancel.\"",
    "日本語で、江戸時代の町人の暮らしと娯楽について詳しく説明してください。",
    "Compare type 1 and type 2 diabetes in a table: causes, symptoms, diagnosis and treatment.",
    "Design SQL tables for a hotel, write a query for the rooms free on given dates, and suggest indexes.",
    "Explique en français les causes et les conséquences de la révolution de 1848.",
    "Summarize a famous football final as a sports almanac would: teams, scorers, minutes, attendance and aftermath.",
    "A farmer has 120 hens. Three quarters lay an egg a day, and she sells boxes of 6 for $2.50. "
    "What does she earn in a week? Show the arithmetic.",
    R"(A call to get_forecast returned <tool_response>{"city": "Tromsø", "days": [{"high": -2, "low": -9, "snow_cm": 14}, {"high": 1, "low": -4, "snow_cm": 0}], "wind_kph": 46}</tool_response>
Tell me which day is better for a hike, and write the JSON call that would fetch the same for Bodø.)",
    "用中文解释什么是动态规划，并用 Python 写出最长公共子序列的解法。",
    "Plan four days in Istanbul for a family with two small children and a modest budget.",
    "한국어로 훈민정음이 만들어진 배경과 글자의 원리를 설명해 주세요.",
    "This JavaScript prints 3 three times. Why, and how do I fix it?\n\n"
    "for (var i = 0; i < 3; i++) { setTimeout(() => console.log(i), 10); }",
    "Review an imaginary band's second album for a music magazine, covering its recording, songs and chart success.",

    "Prove that there are infinitely many primes of the form 4k + 3.",
    "Explique em português como funciona o ciclo da água na Amazônia e o que são os rios voadores.",
    "Write a bash script that archives log files older than 30 days, with a dry-run flag and error handling.",
    "Give me ten names for a bicycle repair shop, each with a slogan and a fitting emoji.",
    "Describe the design, armament and service history of an early twentieth-century battleship.",
    R"(Define a JSON Schema for a function that books a meeting room (date, start, minutes, attendees, optional projector). Then show two valid calls and one invalid call.)",
    "Расскажи, как была открыта периодическая таблица элементов: даты, учёные, споры.",
    "Of nine coins that look alike, one is lighter. Find it in two weighings, then say how many coins four weighings "
    "can handle, reasoning carefully.",
    "Write a Rust function that parses \"key=value\" lines into a HashMap and returns a proper error type.",
    "Spiega in italiano come si prepara un risotto ai funghi, con dosi e tempi.",
    "What is the difference between a trademark, a patent and a copyright? Draft a short licence clause as well.",
    "اكتب مقالة قصيرة عن بيت الحكمة في بغداد وأثره في الرياضيات والطب والترجمة.",
    "Explain how CRISPR edits a gene, first to a child and then to a biochemistry student.",
    "A test finds 95% of faulty chips and flags 2% of good ones. One chip in 80 is faulty. How far can a flag be "
    "trusted?",
    "Schreibe einen Lexikonartikel über die Geschichte der Stadt Leipzig vom Mittelalter bis heute.",
    "Write Python functions to test for a palindrome, count vowels, flatten a nested list and find the nth prime.",

    "Write a cover letter for a nurse who is moving into hospital administration.",
    "Translate into Spanish, Turkish, Vietnamese and Polish: \"The museum opens at nine, but the garden stays shut "
    "until spring.\"",
    "Build an HTML page with CSS and a React component for a sortable to-do list.",
    "Describe the track, intensity, damage and records of a major Atlantic hurricane.",
    "A shop raises a $240 price by 15%, then takes 20% off, then adds 8% tax. Maria buys three. What does she pay?",
    R"(You are an agent with the tools read_file(path), run_shell(command) and edit_file(path, old, new). The test tests/test_dates.py::test_leap_year fails. Think about what to do, and give your first three calls as JSON.)",
    "भारत के संविधान के निर्माण पर एक निबंध लिखिए, जिसमें प्रमुख तिथियाँ और व्यक्ति शामिल हों।",
    "Is it ever right to break a promise? Argue both sides, then give your view.",
    "Jelaskan dalam bahasa Indonesia mengapa Indonesia memiliki banyak gunung berapi.",
    "Write a Dockerfile, a compose file in YAML and a Go HTTP handler for a small service backed by PostgreSQL.",
    "Write a sonnet about a night ferry, then explain its rhyme scheme and imagery.",
    "Explica qué es la inflación, cómo se mide y qué puede hacer un banco central para frenarla.",
    "A 2 kg block slides from rest down a 30° slope with a friction coefficient of 0.2. Find its speed after 5 m.",
    "Label each as positive, negative or mixed, and say why: 1. \"Battery died in a week.\" 2. \"Ugly, but it works!\" "
    "3. \"best purchase ever lol\"",
    "写一篇短篇小说，讲一位老人第一次坐高铁去看望孙女。",
    "Recount the plot, casting, production and reception of a classic film, as an encyclopedia would.",
};

}  // namespace

std::span<const std::string_view> calibration_prompts() { return kCalibrationPrompts; }

}  // namespace bitsmith
