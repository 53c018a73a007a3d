from tests.soak.long_day import long_day


async def test_a_short_day(lab):
    report = await long_day(lab, 3000)
    assert report.outcomes["whole"] > 1500
    assert all(
        (report.outcomes["cancelled"], report.outcomes["refused"], report.kills, report.reloads)
    )
